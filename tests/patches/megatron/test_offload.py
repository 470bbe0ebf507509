"""``optimizer_cpu_offload`` trains and resumes as the optimizer on the device does, with its state on the host."""

import io
from importlib.metadata import version
from uuid import uuid4

import pytest
import torch

from megatron_cases.layout_table import MODELS, SHARDED, largest_error
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron_cases import train

pytestmark = [
    pytest.mark.patched(ranks=1, library="megatron"),
    pytest.mark.skipif(not version("megatron-core").startswith("0.16"), reason="the rules are for 0.16"),
]
OFFLOAD = {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True, "optimizer_offload_fraction": 1.0}
HALF = {**OFFLOAD, "optimizer_offload_fraction": 0.5, "overlap_cpu_optimizer_d2h_h2d": True}
MASTERS_ON_DEVICE = {**HALF, "use_precision_aware_optimizer": False}


def make(model, seed=1, **changes):
    run = train.Run({**MODELS[model], **SHARDED, "num_layers": 1, **changes})
    if seed != 1:
        with torch.no_grad():
            for parameter in run.parts[0].parameters():
                parameter.mul_(seed)
    return run


@pytest.mark.parametrize(
    ("model", "sharding", "saving", "loading"),
    [
        ("bf16", "dp_reshardable", OFFLOAD, OFFLOAD),
        ("dense", "fully_reshardable", HALF, HALF),
        pytest.param("bf16", "dp_zero_gather_scatter", HALF, {}, marks=pytest.mark.slow),
        pytest.param("dense", "dp_zero_gather_scatter", {}, OFFLOAD, marks=pytest.mark.slow),
        pytest.param("bf16", "fully_reshardable", MASTERS_ON_DEVICE, MASTERS_ON_DEVICE, marks=pytest.mark.slow),
    ],
)
def test_training_and_resuming_give_the_numbers_without_offload(target, model, sharding, saving, loading):
    expected, folder = make(model).prepare().steps(0, 4), uuid4().hex
    run = make(model, sharding=sharding).prepare(**saving)
    found = run.steps(0, 2)
    train.save(run.everything(loading=False), folder)
    found += make(model, seed=2, sharding=sharding).prepare(**loading).resume(folder).steps(2, 4)
    assert largest_error(found, expected) < (1e-5 if model == "dense" else 2e-3)


def test_weights_that_are_loaded_later_are_the_ones_trained(target):
    expected, run = make("dense", seed=2), make("dense").prepare(**OFFLOAD)
    run.parts[0].load_state_dict(expected.parts[0].state_dict())
    assert largest_error(run.steps(0, 2), expected.prepare().steps(0, 2)) < 1e-5


def test_loading_the_groups_alone_changes_no_weight():
    source, run = make("dense").prepare(**OFFLOAD), make("dense").prepare(**OFFLOAD)
    before, file = [parameter.clone() for parameter in run.parts[0].parameters()], io.BytesIO()
    torch.save(source.optimizer.state_dict(), file)
    run.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert all(torch.equal(*pair) for pair in zip(before, run.parts[0].parameters(), strict=True))


def test_float16_gradients_are_refused_before_training():
    run = make("dense", fp16=True, params_dtype=torch.float16)
    sharded = train.DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = train.DistributedDataParallel(run.config, sharded, train.Float16Module(run.config, run.parts[0]))
    settings = train.OptimizerConfig(lr=0.1, fp16=True, use_distributed_optimizer=True, **OFFLOAD)
    with pytest.raises(RuntimeError, match="cannot take float16 gradients"):
        train.get_megatron_optimizer(settings, [model])


def test_twelve_bytes_of_each_parameter_leave_the_npu(npu):
    def held(**settings):
        run = make("bf16", hidden_size=128, ffn_hidden_size=128)
        before = torch.cuda.memory_allocated()
        run.prepare(**settings).step(0)
        alive.append(run)
        return (torch.cuda.memory_allocated() - before) / sum(part.numel() for part in run.parts[0].parameters())

    alive = []
    held(**OFFLOAD)  # fills the caches
    assert held() - held(**OFFLOAD) == pytest.approx(12, abs=0.5)
