"""--cp under other people's wrappers and trainers. The oracle is a plain loop over stock code, on one rank."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from stock import tiny_model, token_ids, unpatched
from sweeps.common import FUSED, outcomes

pytestmark = [
    pytest.mark.needs("transformers>=4.57"),
    pytest.mark.patched(ranks=2, options=["--cp=2"]),
    pytest.mark.xdist_group("split in two"),
]
RATE, STEPS = 0.3, 3
PEFT = ["lora", "dora", "ia3", "prompt"]


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))


@pytest.fixture(autouse=True)
def _something_is_split():
    before = outcomes()["split", FUSED]
    yield
    assert outcomes()["split", FUSED] > before


def batches():
    return [{"input_ids": ids, "labels": ids} for ids in token_ids(2 * STEPS).chunk(STEPS)]


def loop(model, after_backward=lambda: None):
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for batch in batches():
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        after_backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.fixture(scope="module")
def expected():
    model, norms = tiny_model(), []
    with unpatched():
        losses = loop(model, lambda: norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()))
    return losses, norms


@pytest.mark.needs("deepspeed")
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_zero(expected, stage, monkeypatch):
    import deepspeed

    # Only inference uses this operator, which takes a minute to compile.
    monkeypatch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
    model, losses, norms = tiny_model(), [], []
    zero = {"stage": stage, "reduce_bucket_size": 3000, "stage3_param_persistence_threshold": 40}
    config = {"train_batch_size": 2, "train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    config.update(zero_allow_untested_optimizer=True, gradient_clipping=1e9)
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), RATE), config=config)
    for batch in batches():
        engine.backward(loss := engine(**batch).loss)
        engine.step()
        losses.append(loss.item())
        norms.append(float(engine.get_global_grad_norm()))
    engine.destroy()
    assert_close((losses, norms), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("has_original_parameters", [False, True])
def test_fsdp1(expected, has_original_parameters):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model, norms = tiny_model(), []
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    model = FullyShardedDataParallel(
        model, auto_wrap_policy=policy, use_orig_params=has_original_parameters, device_id=torch.device("cpu")
    )
    losses = loop(model, lambda: norms.append(model.clip_grad_norm_(1e9).item()))
    assert_close((losses, norms), expected, rtol=1e-4, atol=0)


def train_with_peft(method):
    import peft

    targets = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    config = {
        "lora": lambda: peft.LoraConfig(**targets, modules_to_save=["lm_head"]),
        "dora": lambda: peft.LoraConfig(**targets, use_dora=True),
        "ia3": lambda: peft.IA3Config(**targets, feedforward_modules=["down_proj"]),
        "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    }[method]()
    model = peft.get_peft_model(tiny_model(), config)
    return loop(model), [value.detach() for value in model.parameters()]


@pytest.fixture(scope="module")
def expected_of_peft():
    with unpatched():
        return {method: train_with_peft(method) for method in PEFT}


@pytest.mark.needs("peft")
@pytest.mark.parametrize("method", PEFT)
def test_peft(expected_of_peft, method):
    assert_close(train_with_peft(method), expected_of_peft[method], rtol=1e-4, atol=1e-5)


@pytest.mark.needs("lightning")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_lightning(expected, strategy, monkeypatch):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setattr(os, "environ", dict(os.environ))  # it takes variables away as it ends
    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny_model()

        def configure_model(self):
            for part in (*self.model.model.layers, self.model) if strategy == "fsdp2" else ():
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            losses.append((loss := self.model(input_ids=batch, labels=batch).loss).item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    chosen = ModelParallelStrategy(2, 1) if strategy == "fsdp2" else strategy
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=chosen, max_epochs=1, barebones=True)
    rows = token_ids(2 * STEPS)
    order = list(torch.utils.data.DistributedSampler(rows, 1, 0, seed=0))  # Lightning shuffles unless told otherwise
    trainer.fit(Module(), torch.utils.data.DataLoader(rows[torch.tensor(order).argsort()], batch_size=2))
    assert_close(losses, expected[0], rtol=1e-4, atol=0)


@pytest.mark.needs("trl")
def test_grpo_sees_each_prompt_once(tmp_path):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(61)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    prompts, seen = [f"w{number} w5 w6 w7 w8" for number in range(10, 26)], []

    def reward(prompts, completions, **_):
        seen.extend(prompts)
        return [float(len(text) % 5) for text in completions]

    config = trl.GRPOConfig(
        tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2, num_generations=2, bf16=False,
        max_completion_length=6, num_train_epochs=1, report_to=[], save_strategy="no", learning_rate=1e-2,
    )  # fmt: skip
    data, model = datasets.Dataset.from_dict({"prompt": prompts}), tiny_model()
    trl.GRPOTrainer(model, reward, config, train_dataset=data, processing_class=tokenizer).train()
    assert sorted(seen) == sorted(prompts * 2)
    weights = [None, None]
    dist.all_gather_object(weights, model.state_dict())
    assert_close(*weights, rtol=0, atol=0)
