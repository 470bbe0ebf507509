"""Lightning, accelerate, DeepSpeed and TRL with their GPU options. The oracle is a plain loop on stock torch."""

import importlib
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import bfloat16, float16, float32

from patched import IS_STOCK
from regression import ADAM, STEPS, Net, assert_trained, own_batches, shared_folder
from stock import on_stock, tiny_model
from support import HELPERS, execute

pytestmark = pytest.mark.patched(ranks=2)
slow, slow_on_npu = pytest.mark.slow, pytest.mark.slow(target="npu")


@pytest.fixture(scope="module")
def on_plain_torch(tmp_path_factory):
    """Runs in a process of its own: ShardedTensor's table of operators does not survive undoing the rules here."""
    folder = shared_folder(tmp_path_factory.mktemp("stock"))
    script = "import torch, regression; adams = torch.optim.AdamW, torch.optim.Adam\n"
    script += "torch.save(list(map(regression.plain_loop, adams)), 'weights.pt')"
    if dist.get_rank() == 0:
        variables = {"PYTHONPATH": HELPERS, "TORCH_DEVICE_BACKEND_AUTOLOAD": 0}
        execute([sys.executable, "-c", script], folder, variables).ok()
    dist.barrier()
    return torch.load(folder / "weights.pt")


@pytest.fixture
def expected(on_plain_torch):
    return on_plain_torch[0]


@pytest.fixture
def expected_of_adam(on_plain_torch):
    return on_plain_torch[1]


@pytest.fixture(scope="module", autouse=True)
def _group():
    if IS_STOCK:
        return
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=120))


@pytest.fixture(autouse=True)
def _fresh_state():
    """Trainers keep their options in the environment and in class attributes."""
    from accelerate.state import AcceleratorState

    before = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def folder(tmp_path):
    return tmp_path if IS_STOCK else shared_folder(tmp_path)


def local_size(parameters):
    return sum(getattr(parameter, "_local_tensor", parameter).numel() for parameter in parameters)


WHOLE = 58  # the network's parameters


@pytest.mark.needs("lightning")
@pytest.mark.parametrize(
    ("package", "accelerator", "strategy", "precision", "dtype"),
    [
        ("lightning.pytorch", "auto", "auto", "32-true", float32),
        pytest.param("lightning.pytorch", "gpu", "fsdp", "32-true", float32, marks=slow_on_npu),
        pytest.param("lightning.pytorch", "cuda", "fsdp", "16-mixed", float16, marks=slow),
        pytest.param("lightning.pytorch", "gpu", "fsdp2", "32-true", float32, marks=slow),
        pytest.param("lightning.pytorch", "gpu", "ddp", "bf16-true", bfloat16, marks=slow),
        pytest.param("lightning.pytorch", "gpu", "deepspeed_stage_2", "32-true", float32, marks=slow),
        pytest.param("pytorch_lightning", "gpu", "ddp", "bf16-mixed", bfloat16, marks=slow),
        pytest.param("pytorch_lightning", "auto", "fsdp", "bf16-mixed", bfloat16, marks=slow),
    ],
)
def test_lightning_trains_and_resumes(target, expected, folder, package, accelerator, strategy, precision, dtype):
    from torch.distributed.fsdp import fully_shard

    lightning, sizes = importlib.import_module(package), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def configure_model(self):
            if strategy == "fsdp2":
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, _):
            return self.net(own_batches()[self.global_step].to(self.device))

        def configure_optimizers(self):
            sizes.append(local_size(self.parameters()))
            return torch.optim.AdamW(self.parameters(), **ADAM)

    def fit(steps, resume_from=None):
        is_fsdp2 = strategy == "fsdp2"
        chosen = lightning.strategies.ModelParallelStrategy(2, 1, False) if is_fsdp2 else strategy
        trainer = lightning.Trainer(
            accelerator=accelerator, devices=2, strategy=chosen, precision=precision, max_steps=steps, barebones=True
        )
        trainer.fit(module := Module(), [0, 1], ckpt_path=resume_from)
        trainer.save_checkpoint(folder / f"{steps}.ckpt")
        assert module.net.computed_in == (target.name, dtype)
        return module

    fit(STEPS // 2)
    module = fit(STEPS, folder / f"{STEPS // 2}.ckpt")
    assert (max(sizes) < WHOLE) == strategy.startswith("fsdp")
    if strategy.startswith("deepspeed"):  # its checkpoint is a folder of shards
        assert_trained(module.state_dict(), expected, dtype)
        return
    assert b"autopatch" not in (folder / f"{STEPS}.ckpt").read_bytes()
    saved = torch.load(folder / f"{STEPS}.ckpt", map_location="cpu")
    assert_trained(saved["state_dict"], expected, dtype)


@pytest.mark.needs("lightning")
@pytest.mark.parametrize(
    ("package", "strategy", "precision", "dtype"),
    [
        ("lightning.fabric", "ddp", "16-mixed", float16),
        pytest.param("lightning.fabric", "fsdp", "32-true", float32, marks=slow),
        pytest.param("lightning_fabric", "fsdp", "bf16-mixed", bfloat16, marks=slow),
    ],
)
@slow_on_npu
def test_fabric_trains_and_resumes(target, expected, folder, package, strategy, precision, dtype):
    from torch.distributed.fsdp import FullyShardedDataParallel

    fabric = importlib.import_module(package).Fabric(
        accelerator="cuda", devices=-1, strategy=strategy, precision=precision
    )
    fabric.launch()
    for is_resumed, part in enumerate((own_batches()[:2], own_batches()[2:])):
        model = fabric.setup(net := Net())
        state = {"model": model, "adam": fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), **ADAM))}
        if is_resumed:
            fabric.load(folder / "saved", state)
        for rows in part:
            state["adam"].zero_grad()
            fabric.backward(model(fabric.to_device(rows)))
            state["adam"].step()
        fabric.save(folder / ("last" if is_resumed else "saved"), state)
    assert net.computed_in == (target.name, dtype)
    assert (local_size(model.parameters()) < WHOLE) == (strategy == "fsdp")
    with FullyShardedDataParallel.summon_full_params(model):
        assert_trained(dict(net.named_parameters()), expected, dtype)


@pytest.mark.parametrize(
    ("version", "precision", "dtype"),
    [(0, "fp16", float16), (1, "no", float32), (1, "fp16", float16), (2, "no", float32), (2, "fp16", float16)],
)
@slow_on_npu
def test_accelerate_shards_scales_and_resumes(target, expected, folder, version, precision, dtype):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import GradScalerKwargs

    options = {"sync_module_states": True, "use_orig_params": True} if version == 1 else {}
    plugin = FullyShardedDataParallelPlugin(fsdp_version=version, **options) if version else None
    for is_resumed, part in enumerate((own_batches()[:2], own_batches()[2:])):
        handlers = [GradScalerKwargs(init_scale=512.0)]
        accelerator = Accelerator(mixed_precision=precision, fsdp_plugin=plugin, kwargs_handlers=handlers)
        net = Net()
        model, adam = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), **ADAM))
        if is_resumed:
            accelerator.load_state(folder)
        for rows in part:
            accelerator.backward(model(rows.cuda()))
            adam.step()
            adam.zero_grad()
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
    assert net.computed_in == (target.name, dtype)
    assert (local_size(model.parameters()) < WHOLE) == bool(version)
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        assert_trained(weights, expected, dtype)
    if precision == "fp16":  # an overflow on one rank makes both skip the step
        accelerator.backward(model(part[0].cuda()) * (1e30 if accelerator.is_main_process else 1))
        adam.step()
        assert adam.step_was_skipped and accelerator.scaler.get_scale() == 256


@slow_on_npu
def test_only_the_script_takes_the_job_for_one_on_gpus(target):
    from accelerate import DistributedType, PartialState

    kind = PartialState().distributed_type
    assert kind == DistributedType.MULTI_GPU and kind in ["MULTI_GPU"] and (kind != "MULTI_GPU") is False
    assert kind == f"MULTI_{target.name.upper()}" and kind != DistributedType.FSDP and {kind: 1}[kind]
    assert not eval(compile("kind == 'MULTI_GPU'", "library.py", "eval"), {"__name__": "peft", "kind": kind})


@pytest.mark.needs("deepspeed")
@pytest.mark.parametrize(
    ("stage", "dtype", "is_adamw", "is_offloaded"),
    [
        (1, float32, False, False), (2, float16, True, False), (3, bfloat16, True, False),
        (2, float32, True, True), (3, float32, False, True),
    ],
)  # fmt: skip
@slow
def test_deepspeed_with_its_own_adam(target, expected, expected_of_adam, folder, stage, dtype, is_adamw, is_offloaded):
    import deepspeed

    os.environ["PATH"] = str(folder)  # without ninja, so that nothing is compiled
    zero = {"stage": stage, "reduce_bucket_size": 3000, "stage3_param_persistence_threshold": 0}
    zero.update({"offload_optimizer": {"device": "cpu"}} if is_offloaded else {})
    config = {
        "train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "bf16": {"enabled": dtype == bfloat16},
        "fp16": {"enabled": dtype == float16, "initial_scale_power": 8},
        "optimizer": {"type": "Adam", "params": {**ADAM, "adam_w_mode": is_adamw}},
    }  # fmt: skip
    for is_resumed, part in enumerate((own_batches()[:2], own_batches()[2:])):
        net = Net()
        engine, *_ = deepspeed.initialize(model=net, model_parameters=net.parameters(), config=config)
        if is_resumed:
            engine.load_checkpoint(str(folder))
        for rows in part:
            engine.backward(engine(rows.cuda()))
            engine.step()
        engine.save_checkpoint(str(folder))
        with deepspeed.zero.GatheredParameters(list(net.parameters())):
            weights = {name: value.clone() for name, value in net.named_parameters()}
        engine.destroy()
    assert net.computed_in == (target.name, dtype)
    assert_trained(weights, expected if is_adamw else expected_of_adam, dtype)


def train_with_trl(method, folder, rows_per_rank, **options):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(61)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    tiny_model().save_pretrained(path := folder / "model")
    if not IS_STOCK:
        dist.barrier()  # only the first rank writes
    prompts = [f"w{number} w5 w6" for number in range(10, 14)]
    columns = {
        "SFT": {"text": prompts},
        "DPO": {"prompt": prompts, "chosen": [" w7 w8"] * 4, "rejected": [" w9 w3"] * 4},
        "GRPO": {"prompt": prompts},
    }[method]
    options.update({"num_generations": 2, "max_completion_length": 4} if method == "GRPO" else {})
    config = getattr(trl, f"{method}Config")(
        folder, per_device_train_batch_size=rows_per_rank, max_steps=3, learning_rate=1e-2, bf16=False, report_to=[],
        save_strategy="no", logging_steps=1, disable_tqdm=True, **options,
    )  # fmt: skip
    rewards = [lambda completions, **_: [float(len(text) % 5) for text in completions]] * (method == "GRPO")
    trainer = getattr(trl, f"{method}Trainer")(
        str(path), *rewards, args=config, train_dataset=datasets.Dataset.from_dict(columns), processing_class=tokenizer
    )
    trainer.train()
    return trainer, [entry["loss"] for entry in trainer.state.log_history[:3]]


@pytest.mark.needs("trl")
@pytest.mark.patched(stock=True)
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
@slow
def test_trl_loads_the_whole_model_on_each_rank(target, folder, method):
    trainer, losses = train_with_trl(method, folder, 4 if IS_STOCK else 2, **({"use_cpu": True} if IS_STOCK else {}))
    if method != "GRPO":  # whose samples depend on the number of ranks
        assert losses == pytest.approx(on_stock(losses), rel=1e-3)
    if not IS_STOCK:
        assert {parameter.device for parameter in trainer.model.parameters()} == {torch.empty(1).cuda().device}
        weights = [None, None]
        dist.all_gather_object(weights, {name: value.cpu() for name, value in trainer.model.state_dict().items()})
        torch.testing.assert_close(*weights, rtol=0, atol=0)
        assert not torch.equal(weights[0]["lm_head.weight"], tiny_model().lm_head.weight)


@pytest.mark.needs("trl")
@pytest.mark.parametrize("version", [1, 2])
@slow
def test_trainer_with_fsdp_and_fp16(target, folder, version):
    from accelerate.state import AcceleratorState

    _, unsharded = train_with_trl("SFT", folder, 2)
    AcceleratorState._reset_state(reset_partial_state=True)
    options = {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": version, "fsdp_version": version}}
    trainer, losses = train_with_trl("SFT", folder, 2, fp16=True, **options)
    assert losses == pytest.approx(unsharded, rel=1e-2) and losses != unsharded
    assert trainer.accelerator.scaler.get_scale() > 1
    assert local_size(trainer.model_wrapped.parameters()) < 0.6 * local_size(tiny_model().parameters())
