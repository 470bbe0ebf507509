"""Liger's stand-in, against float64 formulas and against training without it."""

import random
from functools import partial
from types import SimpleNamespace

import pytest

from autopatch import AutopatchError

pytestmark = pytest.mark.patched


def loss_formula(logits, labels, weight, lse_square_scale, label_smoothing, reduction, softcap, scaled=False):
    """Returns the loss, and the part of it that is z-loss."""
    import torch

    logits = softcap * (logits / softcap).tanh() if softcap else logits
    kept, classes, weight = labels >= 0, labels.clamp(min=0), torch.ones(logits.size(1)) if weight is None else weight
    lse, rows = logits.logsumexp(-1), range(len(labels))
    surprisal = lse[:, None] - logits
    own = surprisal[rows, classes]
    losses = (1 - label_smoothing) * own * weight[classes] + label_smoothing * (surprisal * weight).mean(-1)
    factor = kept * ((-own).exp().detach() if scaled else 1)
    losses, z_losses = losses * factor, lse_square_scale * lse**2 * factor
    if reduction == "mean":
        losses, z_losses = losses / weight[classes][kept].sum(), z_losses / kept.sum()
    return (losses + z_losses, z_losses) if reduction == "none" else ((losses + z_losses).sum(), z_losses.sum())


@pytest.mark.parametrize("is_fused", [False, True])
def test_cross_entropy_follows_the_formula(target, is_fused, monkeypatch):
    import torch
    from liger_kernel.transformers import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss

    from formulas import compare, leaves

    monkeypatch.setattr("autopatch.patches.stand_ins.liger_losses._CHUNK_ELEMENTS", 50)

    def case(seed):
        torch.manual_seed(seed)
        rng, labels = random.Random(seed), torch.randint(11, (9,)).index_fill(0, torch.tensor([2, 5]), -100)
        weight, scaled = rng.choice([None, None, torch.rand(11) + 0.5]), is_fused and rng.random() < 0.4
        options = (
            rng.choice([0, 0, 0.1]),
            rng.choice([0, 0.2]),
            rng.choice(["mean", "sum", "none"]),
            rng.choice([None, 2.0]),
        )
        build = (
            partial(LigerFusedLinearCrossEntropyLoss, use_token_scaling=scaled) if is_fused else LigerCrossEntropyLoss
        )
        extras = dict.fromkeys(["return_z_loss", "return_token_accuracy", "return_predicted_tokens"], seed % 2 == 1)
        loss = build(None if weight is None else weight.cuda(), -100, *options, **extras)
        dtype = torch.bfloat16 if seed % 4 == 0 else torch.float32
        shapes = [(9, 4), (11, 4), rng.choice([None, (11,)])] if is_fused else [(9, 11)]
        seen = SimpleNamespace()

        def ours(x, head=None, bias=None):
            seen.output = loss(head, x, labels.cuda(), bias) if is_fused else loss(x, labels.cuda())
            return getattr(seen.output, "loss", seen.output)

        def plain(x, head=None, bias=None):
            seen.logits = torch.nn.functional.linear(x, head, bias) if is_fused else x
            total, seen.z_loss = loss_formula(seen.logits, labels, weight, *options, scaled)
            return total

        compare(ours, plain, leaves(dtype, *shapes), f"seed {seed}", dtype=torch.float32 if is_fused else dtype)
        if seed % 2:
            predicted = seen.logits.argmax(-1).masked_fill(labels < 0, -1)
            hits = (predicted == labels).float()
            assert seen.output.predicted_tokens.tolist() == predicted.tolist()
            torch.testing.assert_close(
                seen.output.token_accuracy.cpu(), hits if options[2] == "none" else hits.sum() / 7
            )
            torch.testing.assert_close(seen.output.z_loss.cpu(), seen.z_loss.float())

    for seed in range(40 if target.name == "cpu" else 12):
        case(seed)


def test_fused_loss_is_chunked_and_is_zero_without_labels(target, monkeypatch):
    import torch
    from liger_kernel.transformers.model.loss_utils import LigerForCausalLMLoss

    from formulas import compare, leaves

    monkeypatch.setattr("autopatch.kernels.loss.logits.Origin.build", lambda *_: pytest.fail("computed in full"))
    labels, inputs = torch.randint(11, (2, 5)), leaves(torch.float32, (2, 5, 4), (11, 4))

    def ours(x, head, labels=labels):
        return LigerForCausalLMLoss(x, head, labels.cuda(), 4, num_items_in_batch=3, final_logit_softcapping=2.0)

    def plain(x, head):
        return loss_formula((x @ head.T)[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), None, 0, 0, "sum", 2.0)[0] / 3

    compare(ours, plain, inputs, "")
    assert LigerForCausalLMLoss(*inputs, torch.full((2, 5), -100).cuda(), 4).item() == 0


def test_layers_follow_the_formulas(target):
    import torch
    from liger_kernel.transformers import functional as liger

    from formulas import compare, leaves

    def case(seed):
        torch.manual_seed(seed)
        rng, dtype = random.Random(seed), [torch.float32, torch.bfloat16][seed % 2]
        shape, offset, width = rng.choice([(3, 16), (2, 3, 16)]), rng.choice([0.0, 1.0]), rng.choice([8, 16])
        angles = torch.randn(rng.choice([1, 2]), 1, 5, width // 2)
        cos, sin = (torch.cat([table, table], -1)[:, 0].cuda().to(dtype) for table in (angles.cos(), angles.sin()))

        def rms(x):
            return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt()

        def rotated(q, k):
            first, second, rest = torch.cat([q, k], 1).split([width // 2, width // 2, 16 - width], -1)
            turned = torch.complex(first, second) * (1j * angles.double()).exp()
            return torch.cat([turned.real, turned.imag, rest], -1)

        cases = [
            (partial(liger.liger_rms_norm, eps=0.1, offset=offset), lambda x, w: rms(x) * (offset + w), shape, (16,)),
            (
                partial(liger.liger_layer_norm, eps=0.1),
                lambda x, w, b: rms(x - x.mean(-1, True)) * w + b,
                shape,
                (16,),
                (16,),
            ),
            (liger.liger_swiglu, lambda a, b: a * a.sigmoid() * b, shape, shape),
            (liger.liger_geglu, lambda a, b: a * (1.5957691 * (a + 0.044715 * a**3)).sigmoid() * b, shape, shape),
            (lambda q, k: torch.cat(liger.liger_rope(q, k, cos, sin), 1), rotated, (2, 4, 5, 16), (2, 2, 5, 16)),
        ]
        for index, (ours, plain, *shapes) in enumerate(cases):
            compare(ours, plain, leaves(dtype, *shapes), f"seed {seed}, function {index}")

    for seed in range(6):
        case(seed)


@pytest.mark.parametrize(
    "ours, theirs", [("LigerSwiGLUMLP", "llama"), ("LigerPhi3SwiGLUMLP", "phi3"), ("LigerGEGLUMLP", "gemma")]
)
def test_an_mlp_takes_the_place_of_transformers_own(ours, theirs):
    import importlib

    import torch
    from liger_kernel import transformers as liger
    from transformers import AutoConfig

    config = AutoConfig.for_model(theirs, hidden_size=32, intermediate_size=12)
    module = importlib.import_module(f"transformers.models.{theirs}.modeling_{theirs}")
    stock, layer, x = getattr(module, f"{theirs.title()}MLP")(config), getattr(liger, ours)(config), torch.randn(3, 32)
    layer.load_state_dict(stock.state_dict())
    torch.testing.assert_close(layer(x), stock(x))


def test_a_patched_model_takes_ligers_arguments(target):
    import torch
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from torch.utils._pytree import tree_map

    import llama

    apply_liger_kernel_to_llama(rope=False)
    model, ids = llama.build(), llama.batch(1)["input_ids"]
    logits = model(ids).logits.cpu().double().flatten(0, 1)
    labels = torch.where(torch.arange(50) % 3 == 0, logits.argmax(-1), torch.arange(50)).index_fill(
        0, torch.tensor(7), -100
    )
    expected, _ = loss_formula(logits, labels, None, 0, 0, "mean", None, scaled=True)
    extras = {"skip_logits": True, "use_token_scaling": True, "return_token_accuracy": True}
    output = model(ids, shift_labels=labels.view(2, 25).cuda(), **extras)
    assert output.logits.is_pending
    output = tree_map(lambda value: value, output)  # as DDP does
    assert output.token_accuracy.item() == pytest.approx((logits.argmax(-1) == labels).sum().item() / 49)
    assert output.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [torch.autograd.grad(loss, model.lm_head.weight)[0].cpu() for loss in (output.loss, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.slow(target="npu")
def test_trainer_gives_the_same_losses(target, tmp_path):
    from liger_kernel.transformers import AutoLigerKernelForCausalLM
    from transformers import Trainer, TrainingArguments
    from transformers.utils import is_liger_kernel_available

    import llama

    rows, losses = [{"input_ids": [5, n, 9, 2] * 3, "labels": [5, n, 9, 2] * 3} for n in range(8)], []
    for asked in (False, True):
        options = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01, "save_strategy": "no"}
        arguments = TrainingArguments(tmp_path, use_liger_kernel=asked, **options)
        trainer = Trainer(llama.build(), arguments, train_dataset=rows, eval_dataset=rows)
        losses.append([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    assert losses[1] == pytest.approx(losses[0], rel=1e-6) and arguments.use_liger_kernel
    assert not is_liger_kernel_available.__wrapped__()

    trainer.save_model(tmp_path)
    AutoLigerKernelForCausalLM.from_pretrained(tmp_path, rms_norm=False).save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/config.json").read_text() == (tmp_path / "config.json").read_text()


def test_the_other_losses_are_refused_by_name():
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss
    from liger_kernel.transformers import LigerJSD

    for loss in (LigerFusedLinearDPOLoss, LigerJSD):
        with pytest.raises(AutopatchError, match=f"device-liger.liger.*{loss.__name__}"):
            loss()


@pytest.mark.slow
@pytest.mark.needs("trl")
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_gives_the_same_losses(kind, tmp_path):
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    import llama

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate("$_abcdefg")}, "_"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="$", pad_token="_")
    llama.build().save_pretrained(tmp_path)
    row = {"text": "a b c d e f"} if kind == "SFT" else {"prompt": "a b ", "chosen": "c d e", "rejected": "f g"}
    options = {"max_steps": 2, "learning_rate": 0.01, "save_strategy": "no", "bf16": False}
    # With Liger, older releases of TRL leave this loss's weights to the model's forward.
    options |= {"loss_type": "dft"} if kind == "SFT" else {}

    def loss(asked):
        config = getattr(trl, f"{kind}Config")(tmp_path, use_liger_kernel=asked, **options)
        inputs = {"train_dataset": Dataset.from_list([row] * 8), "processing_class": tokenizer}
        return getattr(trl, f"{kind}Trainer")(str(tmp_path), args=config, **inputs).train().training_loss

    assert loss(True) == pytest.approx(loss(False), rel=1e-5)
