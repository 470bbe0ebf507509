"""Calls that a CUDA script makes, each with the result that it expects. They run on the CPU."""

import contextlib
import copy
import io
import os
import pickle
import threading
import time
import warnings
import zipfile

import numpy
import pytest
import torch
from torch import nn

import autopatch

pytestmark = pytest.mark.patched
CPU = torch.device("cpu")
LATE = pytest.param("activated late", marks=pytest.mark.patched(options=None))


@pytest.fixture(scope="module", autouse=True, params=["from the start", LATE])
def variant(request):
    if request.param == "activated late":
        with torch.device("meta"):  # these two fill caches with torch's stock functions
            torch.zeros(1)
        torch.compile(lambda: torch.zeros(1), backend="eager")()
        autopatch.activate(device="cpu")


def spellings():
    return [
        "cuda",
        "cuda:0",
        "cuda:3",
        0,
        numpy.int64(3),
        torch.device("cuda"),
        torch.device("cuda", 1),
        torch.device(0),
    ]


def test_every_spelling_of_the_device():
    for device in spellings():
        x = torch.ones(2)
        made = [
            torch.zeros(2, device=device), torch.tensor([1], device=device), torch.arange(1, device=device),
            torch.asarray([1], device=device), torch.randn_like(x, device=device), x.new_empty(1, device=device),
            torch.fft.fftfreq(4, device=device), torch.signal.windows.hann(4, device=device),
            x.to(device), x.to(device=device), x.to(device, torch.half, non_blocking=True), x.cuda(device),
            nn.Linear(1, 1, device=device).weight, nn.Linear(1, 1).to(device).weight,
            nn.Linear(1, 1).cuda(device).weight, nn.Linear(1, 1, device="meta").to_empty(device=device).weight,
        ]  # fmt: skip
        assert all(tensor.device == torch.device(device) == CPU for tensor in made), device
    assert torch.ones(1, 1, 2, 2).cuda(memory_format=torch.channels_last, non_blocking=True).device == CPU
    assert torch.ones(1).untyped_storage().cuda().device == CPU


def test_every_factory_of_this_torch_is_covered():
    schemas = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::")]
    names = {schema.name[6:] for schema in schemas if any(item.name == "device" for item in schema.arguments)}
    found = [getattr(owner, name) for name in names for owner in (torch, torch.Tensor) if hasattr(owner, name)]
    public = [item for item in found if not item.__name__.startswith("_") and not isinstance(item, type)]
    assert len(public) > 40
    assert [item.__name__ for item in public if not hasattr(item, "__wrapped__")] == []


def test_device_class_is_still_the_class():
    device = torch.device(type="cuda", index=0)
    assert type(device) is torch.device and isinstance(torch.ones(1).device, torch.device)
    assert pickle.loads(pickle.dumps(device)) == copy.deepcopy(device) == CPU
    assert torch.device("meta").type == "meta" and torch.device("cpu", 2).index == 2
    for wrong in ("cuda:x", "cudas", -1):
        with pytest.raises(RuntimeError):
            torch.device(wrong)


def test_only_device_arguments_are_mapped():
    torch.save({"cuda": "cuda:0", "nccl": torch.ones(1)}, "run_cuda.pt")
    assert os.path.exists("run_cuda.pt")
    assert torch.load("run_cuda.pt")["cuda"] == "cuda:0"
    assert torch.full((1,), 0).item() == 0 and torch.ones(1).to(torch.int8).dtype == torch.int8


def test_default_device():
    with torch.device("meta"):
        assert torch.zeros(1).is_meta and nn.Linear(1, 1).weight.is_meta and torch.fft.fftfreq(2).is_meta
        assert torch.zeros(1, device="cuda").device == CPU
    with torch.device("cuda"):
        assert torch.zeros(1).device == CPU
    torch.set_default_device("cuda")
    assert torch.zeros(1).device == torch.get_default_device() == CPU
    torch.set_default_device(None)


def test_availability():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1 and torch.cuda.is_bf16_supported()
    assert torch.distributed.is_nccl_available() and torch.cuda.get_device_capability() >= (8, 0)
    assert torch.ones(1).cuda().is_cuda and not torch.ones(1, device="meta").is_cuda
    assert "CPU" in torch.cuda.get_device_name(0) and torch.cuda.get_device_properties("cuda").total_memory > 0


def test_current_device():
    torch.cuda.set_device(1)
    with torch.cuda.device(2), torch.cuda.device("cuda"):
        assert torch.cuda.current_device() == 2
    assert torch.cuda.current_device() == torch.ones(1).cuda().get_device() == 1
    torch.cuda.set_device(0)


def test_tensor_types():
    assert torch.ones(1).cuda().type() == "torch.cuda.FloatTensor"
    assert torch.ones(1).type("torch.cuda.HalfTensor").dtype == torch.half
    assert torch.ones(1).type(torch.cuda.DoubleTensor).dtype == torch.double
    assert torch.cuda.LongTensor([3]).item() == 3 and isinstance(torch.ones(1), torch.cuda.FloatTensor)


def test_random_numbers():
    def draw():
        return nn.functional.dropout(torch.rand(64, device="cuda"))

    torch.cuda.manual_seed_all(5)
    first, state, second = draw(), torch.cuda.get_rng_state("cuda"), draw()
    assert torch.cuda.initial_seed() == 5 and not torch.equal(first, second)
    torch.cuda.random.set_rng_state(state, 0)
    assert torch.equal(draw(), second)
    torch.cuda._lazy_call(lambda: torch.cuda.default_generators[3].set_state(state))
    with torch.random.fork_rng(devices=[0]):
        draw()
    assert torch.equal(draw(), second)
    torch.cuda.manual_seed(5)
    assert torch.equal(draw(), first)


def test_random_state_from_a_gpu():
    saved = torch.arange(16, dtype=torch.uint8)
    draws = []
    for state in (saved, saved, saved + 1):
        torch.cuda.set_rng_state_all([state])
        draws.append(torch.rand(4, device="cuda").tolist())
    assert draws[0] == draws[1] != draws[2]


def test_generators():
    expected = torch.rand(3, generator=torch.Generator().manual_seed(1))
    for generator in (torch.Generator("cuda"), torch.Generator(device="cuda:1"), torch.Generator(0)):
        assert type(generator) is torch.Generator
        assert torch.equal(torch.rand(3, device="cuda", generator=generator.manual_seed(1)), expected)
    assert torch.equal(pickle.loads(pickle.dumps(generator)).get_state(), generator.get_state())


def test_streams_and_events():
    stream, start, end = (
        torch.cuda.Stream(priority=-1),
        torch.cuda.Event(True),
        torch.cuda.Event(enable_timing=True),
    )
    stream.wait_stream(torch.cuda.current_stream())
    start.record()
    with torch.cuda.stream(stream), stream, torch.cuda.nvtx.range("step"):
        torch.ones(1).cuda().record_stream(stream)
        time.sleep(0.01)
    stream.record_event(end).synchronize()
    torch.cuda.synchronize("cuda:0")
    assert start.elapsed_time(end) >= 10 and end.query() and stream.query()
    assert isinstance(torch.cuda.default_stream(), torch.cuda.Stream)
    assert torch.Stream(device="cuda").device.type == torch.Stream().device.type == "cpu"


def test_memory_figures():
    torch.cuda.empty_cache()
    before, size = torch.cuda.memory_allocated(), 200 << 20
    block = torch.ones(size, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated(0) - before > 0.9 * size
    del block
    assert torch.cuda.max_memory_allocated() - before > 0.9 * size
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] - before < 0.5 * size
    free, total = torch.cuda.mem_get_info()
    assert 0 < free < total and "MiB" in torch.cuda.memory_summary()


def test_pinned_memory():
    x = torch.ones(2)
    pinned = x.pin_memory()
    assert pinned.is_pinned() and pinned.data_ptr() != x.data_ptr() and torch.equal(pinned, x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(torch.utils.data.DataLoader(range(4), pin_memory=True))) == 4


def test_autocast():
    layer, x = nn.Linear(2, 2).cuda(), torch.ones(1, 2, device="cuda")
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert layer(x).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16 and torch.is_autocast_enabled()
        with torch.autocast(device_type="cuda"):
            assert layer(x).dtype == torch.bfloat16
        with torch.amp.autocast("cuda", enabled=False):
            assert layer(x).dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
    for context in (torch.autocast("cuda"), torch.autocast("cuda:0"), torch.cuda.amp.autocast()):
        with context:
            assert layer(x).dtype == torch.float16


def test_autocast_reaches_recomputation_and_custom_functions():
    from torch.utils.checkpoint import checkpoint

    seen = []

    class Note(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(context, x):
            assert x.dtype == torch.float32
            return x.clone()

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(context, gradient):
            return gradient

    def block(x):
        seen.append((x @ x).dtype)
        return Note.apply(x @ x).sin()

    for reentrant in (True, False):
        with torch.autocast("cuda", torch.bfloat16):
            loss = checkpoint(block, torch.ones(2, 2, requires_grad=True), use_reentrant=reentrant).sum()
        loss.backward()
    assert seen == [torch.bfloat16] * 4


def test_grad_scaler():
    for scaler in (torch.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler()):
        weight = nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], lr=0.5)
        for factor in (float("inf"), 1.0):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert (weight.item(), scaler.get_scale()) == (0.5, 2.0**15)


def test_fused_optimizers():
    def trained(kind, **options):
        weight = nn.Parameter(torch.arange(4.0, device="cuda"))
        optimizer = kind([weight], lr=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
        return weight

    for kind in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD):
        torch.testing.assert_close(trained(kind, fused=True), trained(kind))
    torch.testing.assert_close(trained(torch.optim.AdamW, capturable=True), trained(torch.optim.AdamW))


def saved_on_a_gpu(value):
    """A checkpoint differs from the CPU's only in the device that its pickle records."""
    on_cpu, on_gpu = io.BytesIO(), io.BytesIO()
    torch.save(value, on_cpu)
    with zipfile.ZipFile(on_cpu) as source, zipfile.ZipFile(on_gpu, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1"))
    assert b"cuda:1" in on_gpu.getvalue()
    return on_gpu.getvalue()


def test_checkpoints():
    data = saved_on_a_gpu({"w": torch.arange(3.0), "device": CPU})
    locations = [
        None,
        "cpu",
        "cuda",
        "cuda:2",
        torch.device("cuda"),
        {"cuda:1": "cuda:0"},
        lambda s, _: s.cuda(1),
    ]
    for location in locations:
        for weights_only in (True, False):
            loaded = torch.load(io.BytesIO(data), map_location=location, weights_only=weights_only)
            assert loaded["w"].device == loaded["device"] == CPU and loaded["w"].tolist() == [0, 1, 2]


def test_safetensors():
    from safetensors.torch import load_file, save_file

    save_file({"w": torch.ones(2).cuda()}, "w.safetensors")
    assert all(load_file("w.safetensors", device=device)["w"].device == CPU for device in ("cuda", "cuda:0", 0))


def test_threads_and_backward():
    devices = []
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: devices.append(torch.ones(1, device="cuda").device))
    thread = threading.Thread(target=x.sum().backward)
    thread.start()
    thread.join()
    assert devices == [CPU]


def test_patched_functions_are_still_torchs_own():
    seen = []

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    torch.zeros_like(torch.ones(1).as_subclass(Spy)).to("cuda")
    assert seen == [torch.zeros_like, torch.Tensor.to]
    for function in (torch.zeros, torch.cuda.synchronize, torch.Tensor.to):
        assert pickle.loads(pickle.dumps(function)) is function
    assert nn.LazyLinear(2).to("cuda").cuda()(torch.ones(1, 3)).shape == (1, 2)
    traced = torch.fx.symbolic_trace(lambda x: torch.ones_like(x, device="cuda") + x)
    assert traced(torch.ones(1)).item() == 2


def test_compile():
    layer = nn.Linear(2, 2).cuda()

    def step(x):
        assert x.is_cuda
        device = torch.device("cuda" if torch.cuda.is_available() else "meta")
        y = x.cuda().to("cuda:0") + torch.arange(2, device="cuda") + torch.ones(2, device=device)
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return layer(y + x.new_ones(2).to(0))

    x = torch.rand(3, 2).cuda()
    for backend in ("aot_eager", "inductor"):
        torch.compiler.reset()
        compiled = torch.compile(step, backend=backend, fullgraph=True)
        torch.testing.assert_close(compiled(x), step(x))
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(x)


class PassOn(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, PassOn, lambda: torch.device("cuda")])
def test_compile_tensor_methods_that_are_called_as_functions(mode):
    """A function mode calls them so, and transformers 4.57 builds its masks in one."""

    def step(x):
        y = x.new_ones(2) + x.new_full((2,), 3.0).to(torch.float64).float() + x.new_zeros(2).type(torch.float32)
        return torch.Tensor.to(y + torch.Tensor.new_ones(x, 2), torch.float64)

    x = torch.rand(2).cuda()
    torch.compiler.reset()
    with mode():
        found = torch.compile(step, backend="aot_eager", fullgraph=True)(x)
    assert found.tolist() == [5, 5] and found.dtype == torch.float64 and found.device == x.device


@pytest.mark.needs("torch>=2.13")
def test_compile_with_streams_and_events():
    start = torch.cuda.Event(enable_timing=True)

    def step(x):
        start.record()
        with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
            x = x + torch.ones(1, device=torch.cuda.current_device())
        torch.cuda.synchronize()
        end = torch.cuda.Event(enable_timing=True)
        end.record()
        return x, end

    x, end = torch.compile(step, backend="aot_eager")(torch.ones(1))
    assert x == 2 and start.elapsed_time(end) > 0


class Scripted(nn.Module):
    def forward(self, x: torch.Tensor, device: torch.device) -> torch.Tensor:
        y = torch.zeros(2, device=x.device) + torch.ones_like(x) + torch.tensor([1.0]) + torch.arange(2)
        return (y + x.new_ones(2)).to(torch.device("cpu")).to(device)


def test_jit():
    scripted = torch.jit.script(Scripted())
    assert scripted(torch.ones(2), torch.device("cuda")).tolist() == [3, 4]
    scripted.save("scripted.pt")
    assert torch.jit.load("scripted.pt", map_location="cuda")(torch.ones(2), CPU).tolist() == [3, 4]
    assert torch.jit.trace(lambda x: x.cuda() + torch.ones(1, device="cuda"), torch.ones(1))(torch.ones(1)) == 2


def test_what_cannot_be_mapped_says_so():
    from torch.utils import cpp_extension

    refused = {
        "CUDA graph": [torch.cuda.CUDAGraph, lambda: torch.cuda.make_graphed_callables(len, ())],
        'custom CUDA extension "fast"': [
            lambda: cpp_extension.load("fast", ["kernel.cu"]),
            lambda: cpp_extension.load_inline("fast", "", cuda_sources="__global__ void k() {}"),
        ],
        "CUDA driver": [torch.cuda._lazy_init],
        "torch.cuda.current_blas_handle": [torch.cuda.current_blas_handle],
    }
    for subject, calls in refused.items():
        for call in calls:
            with pytest.raises(RuntimeError, match=f"{subject}.*cannot be mapped to cpu.*device-"):
                call()
