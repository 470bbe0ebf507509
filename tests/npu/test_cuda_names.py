"""Parts of CUDA's interface that torch_npu has in another form, or lacks."""

import inspect
import io
import pickle
import re
from functools import partial
from pathlib import Path

import pytest
import torch

import autopatch
import fake_cann

pytestmark = pytest.mark.patched


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def test_every_field_of_the_properties_has_a_value(target):
    stubs = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    fields = re.findall(r"(\w+): (\w+)", re.search(r"(?s)class _CudaDeviceProperties:(.*?)\n\n", stubs)[1])
    properties = torch.cuda.get_device_properties(device="cuda:0")
    assert len(fields) > 10 and all(getattr(properties, name) is not None for name, _ in fields)
    assert all(type(getattr(properties, name)) is int for name, kind in fields if kind == "_int")
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability() == (8, 0)
    assert properties.name == torch.cuda.get_device_name(device=0) and properties.total_memory > 0


def test_torch_npus_variable_gives_the_capability(npu, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "9.0")
    assert torch.cuda.get_device_capability() == (9, 0) and torch.cuda.get_device_properties().major == 9


def to_card(index, storage, location):
    return storage.cuda(index) if location.startswith("cuda") else None


MAP_LOCATIONS = {
    "none": (None, "npu:0"),
    "name": ("cuda:1", "npu:1"),
    "device": (lambda: torch.device("cuda", 1), "npu:1"),
    "dict": ({"cuda:0": "cuda:1"}, "npu:1"),
    "dict for another card": ({"cuda:1": "cpu"}, "npu:0"),
    "dict to the cpu": ({"cuda:0": "cpu"}, "cpu"),
    "dict of npus": ({"npu:0": "npu:1"}, "npu:1"),
    "function": (lambda: lambda storage, _: storage.cuda(1), "npu:1"),
    "function of the location": (lambda: partial(to_card, 1), "npu:1"),
    "function that keeps it": (lambda: lambda storage, _: storage, "cpu"),
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("form", MAP_LOCATIONS)
def test_map_location(target, form, is_zip):
    if not is_zip and target.name == "npu" and torch.__version__ < "2.13":
        pytest.skip("older torch_npu loads such a file only to the CPU")
    where, expected = MAP_LOCATIONS[form]
    file = saved({"weight": torch.arange(3.0).cuda()}, _use_new_zipfile_serialization=is_zip)
    loaded = torch.load(file, where() if callable(where) else where)["weight"]
    assert (str(loaded.device), loaded.tolist()) == (expected if target.name == "npu" else "cpu", [0, 1, 2])


def test_storages_and_pinning(target):
    storage = torch.UntypedStorage(8, device="cuda")
    assert storage.device.type == target.name and storage.is_cuda and storage.nbytes() == 8
    assert torch.ones(2).untyped_storage().to(device="cuda:0").device.type == target.name
    assert torch.ones(2).pin_memory("cuda").is_pinned("cuda")
    (batch,) = torch.utils.data.DataLoader(torch.arange(2), 2, pin_memory=True, pin_memory_device="cuda")
    assert batch.is_pinned()


def test_a_cast_to_float64_gives_float64(target):
    x, wide = torch.ones(2, device="cuda", requires_grad=True), torch.ones(1, dtype=torch.float64, device="cuda")
    casts = x.double(), x.to(torch.float64), x.to(dtype=float), x.to(wide), x.type(torch.float64), x.type_as(wide)
    for cast in (*casts, x.type(torch.cuda.DoubleTensor), torch.nn.Linear(1, 1).cuda().double().weight * 0 + 1):
        assert cast.dtype == torch.float64 and (cast + 2**-40).flatten()[0].item() == 1 + 2**-40
    sum(casts).sum().backward()
    assert x.grad.tolist() == [len(casts)] * 2 and x.grad.dtype == torch.float32


@pytest.mark.parametrize("how", ["set_autocast_gpu_dtype", "set_autocast_dtype"])
def test_setting_autocasts_dtype(target, how):
    choose = partial(getattr(torch, how), *["cuda"] * ("gpu" not in how))
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda"):
        choose(torch.bfloat16)
        assert (x @ x).dtype == torch.bfloat16
    assert torch.get_autocast_dtype("cuda") == torch.float16
    choose(torch.bfloat16)
    try:
        with torch.autocast("cuda"):
            assert (x @ x).dtype == torch.bfloat16
    finally:
        choose(torch.float16)


def test_nsight_calls_do_nothing_and_other_runtime_calls_are_errors(target):
    assert torch.cuda.check_error(torch.cuda.cudart().cudaProfilerStart()) is None
    assert torch.cuda.cudart().cudaProfilerStop() == 0
    with pytest.raises(autopatch.AutopatchError, match=r"cudart\(\).cudaHostRegister needs a real CUDA device"):
        torch.cuda.cudart().cudaHostRegister(0, 0, 0)


def test_the_profilers_watch_the_npu(npu):
    kinds, x = torch.profiler.ProfilerActivity, torch.ones(64, 64, device="cuda")
    for profile in (
        torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]),
        torch.profiler.profile(activities=[kinds.CUDA]),
        torch.profiler.profile(),
        torch.autograd.profiler.profile(use_device="cuda"),
    ):
        with profile:
            x @ x
        averages = profile.key_averages()
        assert "aten::matmul" in averages.table(sort_by="cuda_time_total")
        assert sum(event.device_time_total for event in averages) > 0 or torch.version.cuda


@pytest.mark.needs("torch>=2.9")
def test_a_pool_takes_cudas_options_or_names_the_one_it_lacks(npu):
    assert torch.cuda.MemPool(None, use_on_oom=False).id
    if "use_on_oom" not in inspect.signature(torch.npu.MemPool).parameters:
        with pytest.raises(autopatch.AutopatchError, match="use_on_oom"):
            torch.cuda.MemPool(use_on_oom=True)


def test_memory_history_and_pools(npu, tmp_path):
    torch.cuda.memory._record_memory_history(max_entries=100, stacks="python")
    try:
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            kept = torch.empty(12345, dtype=torch.uint8, device="cuda")
        torch.cuda.memory._dump_snapshot(str(tmp_path / "snapshot.pickle"))
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    assert any(event["addr"] == kept.data_ptr() for event in snapshot["device_traces"][0])
    assert any(tuple(segment["segment_pool_id"]) == pool.id for segment in torch.cuda.memory_snapshot())


def test_classes_take_cudas_arguments_and_torch_npus(npu):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.StreamContext(stream=stream):
        assert torch.cuda.current_stream() == stream
    assert torch.cuda.graph(graph, None, stream, "relaxed").capture_error_mode == "relaxed"
    assert torch.cuda.graph(cuda_graph=graph).npu_graph is torch.npu.graph(npu_graph=graph).npu_graph is graph
    assert torch.cuda.can_device_access_peer(device=0, peer_device=1)


@pytest.mark.needs("torch>=2.9")
def test_an_argument_that_torch_npu_lacks_is_an_error_unless_it_is_the_default(npu):
    assert isinstance(torch.cuda.Event(enable_timing=True, external=False), torch.npu.Event)
    assert isinstance(torch.cuda.CUDAGraph(keep_graph=False), torch.npu.NPUGraph)
    with pytest.raises(autopatch.AutopatchError, match="The argument keep_graph of CUDAGraph"):
        torch.cuda.CUDAGraph(keep_graph=True)


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "AdamW with a tensor lr": lambda parameters, lr, **more: torch.optim.AdamW(parameters, torch.tensor(lr), **more),
    "Adam": partial(torch.optim.Adam, weight_decay=0.1, amsgrad=True),
    "SGD": partial(torch.optim.SGD, momentum=0.9),
    "Adagrad": torch.optim.Adagrad,
}


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_optimizers_give_the_plain_ones_steps(npu, name, scales):
    def train(device, **options):
        weights = [torch.nn.Parameter(torch.linspace(-1, 1, size).to(device)) for size in (3, 5)]
        optimizer = OPTIMIZERS[name](weights, lr=0.1, **options)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**-20, enabled=scales)  # so small that Adam's eps shows it
        for step in range(4):
            optimizer.zero_grad()
            overflow = torch.inf if scales and step == 1 else 1.0
            scaler.scale(sum(weight.sin().sum() for weight in weights) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
        return torch.cat(weights).detach().cpu()

    with fake_cann.counting() if npu.is_fake else io.BytesIO() as counts:
        found = train("cuda", fused=True)
    torch.testing.assert_close(found, train("cpu", foreach=False), atol=1e-5, rtol=1e-5)
    if npu.is_fake:
        assert [one for one in counts.operators if "_fused" in one] == ["_fused_adamw_"] * (name == "AdamW")
