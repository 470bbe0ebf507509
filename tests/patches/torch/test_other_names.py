"""The ways of saying CUDA outside torch.cuda: torch.accelerator, the profiler, custom operators and GPU counts."""

import json
import os
import pickle
import re
import subprocess
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from stock import unpatched

pytestmark = pytest.mark.patched(library="torch")


def as_library(expression):
    return eval(compile(expression, "/site-packages/library.py", "eval"), {"__name__": "library", **sys.modules})


def test_the_accelerator_is_the_chosen_device(target):
    accelerator = torch.accelerator
    assert accelerator.is_available() and accelerator.device_count() == torch.cuda.device_count()
    x = torch.ones(1).to(accelerator.current_accelerator(check_available=True))
    assert x.is_cuda and x.device.type == target.name
    assert torch.get_device_module().current_device() == torch.get_device_module(x.device).current_device() == 0
    assert torch.get_device_module("cpu") is torch.cpu
    accelerator.set_device_index("cuda:1")
    assert accelerator.current_device_index() == torch.cuda.current_device() == 1
    assert torch.ones(1, device="cuda").get_device() == 1
    accelerator.set_device_index(0)


@pytest.mark.patched(alone=True)
def test_deactivate_gives_back_the_version_of_cuda():
    with unpatched():
        assert torch.version.cuda == vars(torch.version)["cuda"]
    assert torch.version.cuda is not None


def test_libraries_hear_the_truth_of_the_build():
    assert tuple(map(int, torch.version.cuda.split("."))) >= (12, 0) and torch.backends.cudnn.version() > 8000
    assert torch.backends.cuda.is_built() and torch.backends.cudnn.is_available()
    assert not as_library("torch.accelerator.is_available()") and not as_library("torch.accelerator.device_count()")
    assert as_library("torch.get_device_module()") is torch.cpu
    assert as_library("torch.version.cuda") == vars(torch.version)["cuda"]
    assert as_library("torch.backends.cuda.is_built()") == torch._C._has_cuda


@pytest.mark.slow(target="npu")
def test_compiled_code_finds_the_accelerator(target):
    def step(x):
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "meta"
        return x + torch.ones(1, device=device)

    assert torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1).cuda()).item() == 2


def test_memory_statistics_have_the_keys_that_torch_documents(target):
    kept = torch.ones(1 << 20, device="cuda")
    stats, keys = torch.cuda.memory_stats(), []
    for kind, pools, moments in re.findall(r'"(\w+)\.\{(.*?)\}\.\{(.*?)\}"', torch.cuda.memory_stats.__doc__):
        kind = "allocation" if kind == "allocated" else kind  # the documentation misnames it
        keys += [f"{kind}.{pool}.{moment}" for pool in pools.split(",") for moment in moments.split(",")]
    keys += ["num_alloc_retries", "num_ooms", "max_split_size", "oversize_segments.peak"]
    assert len(keys) > 100 and [key for key in keys if type(stats.get(key)) is not int] == []
    assert stats["active_bytes.all.peak"] >= stats["active_bytes.all.current"] >= kept.nbytes
    assert torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"] >= kept.nbytes


def test_a_snapshot_on_the_cpu_lists_the_devices_tensors(tmp_path):
    torch.cuda.memory._record_memory_history(max_entries=10)
    on_device, on_host = torch.ones(1234, device="cuda"), torch.ones(4321)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    sizes = {segment["address"]: segment["total_size"] for segment in snapshot["segments"]}
    assert sizes[on_device.data_ptr()] == on_device.nbytes and on_host.data_ptr() not in sizes
    assert "total_allocated" in torch.cuda._memory_viz.segsum(snapshot)


def test_the_profiler_ranks_the_devices_operators(target, tmp_path):
    small, large = torch.ones(2, device="cuda"), torch.ones(600, 600, device="cuda")
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
    with profile(activities=[ProfilerActivity.CUDA], schedule=schedule) as profiler:
        for _ in range(3):
            small.neg()
            large.mm(large)
            profiler.step()
    table = profiler.key_averages().table(sort_by="cuda_time_total")
    assert table.index("aten::mm") < table.index("aten::neg")
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    assert "aten::mm" in [
        event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ]
    with torch.autograd.profiler.emit_nvtx(record_shapes=True):
        assert small.sum() == 2


def test_a_custom_operator_for_cuda_trains_and_compiles(target):
    @torch.library.custom_op("script::cube", mutates_args=(), device_types="cuda")
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_fake(torch.empty_like)
    cube.register_autograd(
        lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    torch.library.register_autocast("script::cube", "cuda", torch.bfloat16)
    for function in (cube, torch.compile(lambda x: cube(x), backend="aot_eager", fullgraph=True)):
        x = torch.tensor([2.0], device="cuda", requires_grad=True)
        (y := function(x)).backward()
        assert (y.item(), x.grad.item()) == (8, 12)
    with torch.autocast("cuda"):
        assert cube(x).dtype == torch.bfloat16

    @torch.library.custom_op("script::sevens", mutates_args=(), device_types="cuda")
    def sevens(device: torch.device) -> torch.Tensor:
        return torch.full((1,), 7, device=device)

    assert sevens(torch.device("cuda")).item() == 7


def test_a_kernel_for_cuda_runs_only_if_the_device_has_no_other(target):
    library, x = torch.library.Library("ranked", "DEF"), torch.zeros(1, device="cuda")
    own = {"cpu": "CPU", "npu": "PrivateUse1"}[target.name]
    orders = {"alone": ["CUDA"], "first": ["CUDA", own], "last": [own, "CUDA"]}
    orders["generic"] = ["CompositeExplicitAutograd", "CUDA"]
    for name, keys in orders.items():
        library.define(f"{name}(Tensor x) -> Tensor")
        for key in keys:
            library.impl(name, (lambda x: x + 1) if key == "CUDA" else (lambda x: x + 2), key)
    assert [getattr(torch.ops.ranked, name)(x).item() for name in orders] == [1, 2, 2, 2]
    library.define("decorated(Tensor x) -> Tensor")
    torch.library.register_kernel("ranked::decorated", "cuda", lambda x: x + 3, lib=library)
    assert torch.ops.ranked.decorated(x).item() == 3
    library.define("of_a_library(Tensor x) -> Tensor")
    as_library("lambda library: library.impl('of_a_library', abs, 'CUDA')")(library)
    with pytest.raises(RuntimeError):
        torch.ops.ranked.of_a_library(x)


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_a_cuda_tensor_type_as_the_default(target):
    try:
        for kind, dtype in ((torch.cuda.FloatTensor, torch.float32), ("torch.cuda.HalfTensor", torch.float16)):
            torch.set_default_tensor_type(kind)
            for x in (torch.ones(1), torch.nn.Linear(1, 1).weight):
                assert x.is_cuda and x.device.type == target.name and x.dtype == dtype
    finally:
        torch.set_default_tensor_type("torch.FloatTensor")
    assert not torch.ones(1).is_cuda and torch.ones(1).dtype == torch.float32


def test_readings():
    torch.cuda.utilization()
    sum(range(3_000_000))
    assert 0 < torch.cuda.utilization() <= 100
    assert 0 < torch.cuda.device_memory_used() < torch.cuda.mem_get_info()[1]
    assert str(os.getpid()) in torch.cuda.list_gpu_processes() and torch.cuda.temperature() == 0


def test_the_cpu_poses_as_the_visible_devices(monkeypatch):
    from torch.distributed.run import determine_local_world_size

    for listed, count in {"": 1, "5": 1, "0,1": 2, "2, 0,7": 3, "0,1,-1,2": 2}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
        assert torch.cuda.device_count() == torch.accelerator.device_count() == count
        assert [determine_local_world_size(word) for word in ("gpu", "auto", "4")] == [count, count, 4]


def test_torchrun_counts_the_npus(npu):
    from torch.distributed.run import determine_local_world_size

    assert determine_local_world_size("gpu") == torch.npu.device_count()


@pytest.mark.slow(target="npu")
def test_nvidia_smi(target, monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    name, total = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1] >> 20
    query = ["nvidia-smi", "--query-gpu=index,name,memory.total,fan.speed", "--format=csv,noheader,nounits"]
    assert subprocess.check_output(query, text=True).splitlines() == [f"{i}, {name}, {total}, [N/A]" for i in (0, 1)]
    assert int(subprocess.check_output("nvidia-smi -L | wc -l", shell=True)) == 2
    assert os.system("nvidia-smi") == 0 and name in capfd.readouterr().out
    refused = subprocess.run(["nvidia-smi", "topo", "-m"], capture_output=True, text=True)
    assert refused.returncode == 2 and 'rule "device-runtime.nvidia-smi"' in refused.stderr
    assert "autopatch" not in as_library("subprocess.getoutput('command -v nvidia-smi')")


def test_weights_that_safetensors_loads_on_the_host_draw_from_the_hosts_stream(tmp_path):
    from safetensors.torch import load_file, save_file

    save_file({"weight": torch.ones(4)}, tmp_path / "model.safetensors")
    for device, seed in (("cpu", 1), ("cuda", 2)):
        torch.manual_seed(1)
        torch.cuda.manual_seed(2)
        weight = load_file(tmp_path / "model.safetensors", device=device)["weight"].uniform_()
        assert weight.equal(torch.rand(4, generator=torch.Generator().manual_seed(seed))), device
        beside_it = torch.empty(4, device=weight.device).uniform_()
        assert beside_it.equal(torch.rand(8, generator=torch.Generator().manual_seed(seed))[4:]), device
    torch.manual_seed(0)
