"""bitsandbytes' optimizers: the stand-in's, or the real ones if that package is installed."""

import math
import random
from importlib.metadata import distributions

import pytest

from autopatch import AutopatchError

pytestmark = pytest.mark.patched
IS_REAL = any(distributions(name="bitsandbytes"))
OPTIONS = {
    "PagedAdamW8bit": {"betas": (0.8, 0.9), "eps": 1e-3},
    "Adam8bit": {"betas": (0.8, 0.9), "eps": 1e-3},
    "PagedLion8bit": {"betas": (0.6, 0.9)},
    "AdEMAMix8bit": {"betas": (0.8, 0.9, 0.95), "eps": 1e-3, "alpha": 2.0, "t_alpha": 3, "t_beta3": 3},
    "RMSprop8bit": {"alpha": 0.8, "eps": 1e-3},
    "SGD8bit": {"momentum": 0.8},
    "Adagrad8bit": {"eps": 1e-3},
}


def formula_step(name, lr, decay, w, g, state, step):
    m, v, slow = (state.get(key, 0) for key in ("m", "v", "slow"))
    if "Adam" in name or "AdEMAMix" in name:
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        if "AdEMAMix" in name:
            progress = min(step / 3, 1)
            beta3 = math.exp(math.log(0.8) * math.log(0.95) / math.log(0.95 ** (1 - progress) * 0.8**progress))
            slow = beta3 * slow + (1 - beta3) * g
        mixed = m / (1 - 0.8**step) + 2 * min(step / 3, 1) * slow
        update = mixed / ((v / (1 - 0.9**step)).sqrt() + 1e-3) + decay * w
    elif "Lion" in name:
        update, m = (0.6 * m + 0.4 * g).sign() + decay * w, 0.9 * m + 0.1 * g
    elif "SGD" in name:
        update = m = 0.8 * m + g + decay * w
    else:
        g = g + decay * w
        v = 0.8 * v + 0.2 * g * g if "RMS" in name else v + g * g
        update = g / (v.sqrt() + 1e-3)
    state.update(m=m, v=v, slow=slow)
    return w - lr * update


def skip_if_8_bits_work(target):
    if IS_REAL and target.name == "cpu":
        pytest.skip("bitsandbytes has 8-bit optimizers for the CPU")


@pytest.mark.parametrize("name", OPTIONS)
def test_optimizer_follows_the_formula_across_a_resume(target, name):
    import bitsandbytes as bnb
    import torch

    from formulas import leaves

    skip_if_8_bits_work(target)
    for seed in range(3):
        torch.manual_seed(seed)
        lr, decay = random.Random(seed).uniform(0.01, 0.1), 0.2 * seed
        (param,) = leaves(torch.float32, (70, 60))  # a smaller tensor would have 32-bit state anyway
        weight, state = param.detach().cpu().double(), {}
        optimizer = getattr(bnb.optim, name)([param], lr=lr, weight_decay=decay, **OPTIONS[name])
        for step in range(1, 5):
            grad = torch.randn(param.shape)
            param.grad = grad.cuda()
            optimizer.step()
            weight = formula_step(name, lr, decay, weight, grad.double(), state, step)
            saved, optimizer = optimizer.state_dict(), type(optimizer)([param], lr=1.0, **OPTIONS[name])
            optimizer.load_state_dict(saved)
        torch.testing.assert_close(param.detach().cpu().double(), weight, atol=1e-5, rtol=1e-5)


def test_an_8_bit_checkpoint_resumes(target):
    import torch
    from bitsandbytes.optim import AdamW8bit

    skip_if_8_bits_work(target)
    torch.manual_seed(0)
    param = torch.zeros(10, 30, device="cuda", requires_grad=True)
    optimizer, packed, moments = AdamW8bit([param], lr=0.1, betas=(0.8, 0.9), eps=1e-3), {}, {}
    for number, name in ((1, "m"), (2, "v")):
        codes, table, scales = torch.randint(256, (10, 30), dtype=torch.uint8), torch.rand(256), torch.rand(2)
        packed |= {f"state{number}": codes, f"qmap{number}": table, f"absmax{number}": scales}
        moments[name] = (table[codes.long()] * scales[torch.arange(300).view(10, 30) // 256]).double()
    state = {0: {"step": 5, "__bnb_optimizer_quant_state__": packed}}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    param.grad = torch.ones_like(param)
    optimizer.step()
    expected = formula_step("Adam", 0.1, 0.01, torch.zeros(10, 30), 1.0, moments, 6)
    torch.testing.assert_close(param.detach().cpu(), expected.float())


@pytest.mark.patched(alone=True)
def test_trainer_pages_nothing_and_warns_once(target, tmp_path, capfd):
    import torch
    from transformers import Trainer, TrainingArguments

    import llama

    models, rows = (
        [llama.build(), llama.build()],
        [{"input_ids": [5, n, 9, 2], "labels": [5, n, 9, 2]} for n in range(8)],
    )
    for model, optim in zip(models, ["paged_adamw_8bit", "adamw_torch"], strict=True):
        options = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01, "save_strategy": "no"}
        Trainer(model, TrainingArguments(tmp_path, optim=optim, **options), train_dataset=rows).train()
    torch.testing.assert_close(*(model.lm_head.weight.cpu() for model in models), atol=1e-5, rtol=0)
    assert capfd.readouterr().err.count("runs in its plain form") == 1


@pytest.mark.skipif(IS_REAL, reason="is about the stand-in")
def test_the_stand_in_is_hidden_from_libraries_and_refuses_the_rest():
    import bitsandbytes as bnb
    import torch
    from transformers.utils import is_bitsandbytes_available

    assert not is_bitsandbytes_available.__wrapped__()
    layer = torch.nn.Linear(2, 2)
    assert not isinstance(layer, bnb.nn.Linear4bit)
    with pytest.raises(AutopatchError, match=r"bitsandbytes\.nn\.Linear4bit.*Install"):
        bnb.nn.Linear4bit(2, 2)
    with pytest.raises(AutopatchError, match="percentile_clipping=5"):
        bnb.optim.Adam8bit(layer.parameters(), percentile_clipping=5)

    bnb.optim.GlobalOptimManager.get_instance().override_config(layer.bias, "lr", 0.0)
    before = [param.clone() for param in layer.parameters()]
    layer(torch.ones(2)).sum().backward()
    bnb.optim.Adam8bit(layer.parameters(), min_8bit_size=16).step()
    assert [old.equal(new) for old, new in zip(before, layer.parameters(), strict=True)] == [False, True]
