"""The pack kernels-cpu: half precision through float32, and float32 on oneDNN. The oracles are float64 and stock torch.

Each rule is turned on whatever this processor is, and tiles and thresholds are shrunk, so that small tensors do.
"""

import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import autopatch
from autopatch.base import outcomes
from autopatch.kernels import processor
from autopatch.kernels.half import attention, casts, products
from autopatch.kernels.onednn import attention as onednn_attention
from autopatch.kernels.onednn import primitives
from autopatch.kernels.onednn import products as onednn_products
from autopatch.patches.torch.kernels import decoding
from stock import tiny_model, token_ids, unpatched

pytestmark = pytest.mark.patched
HALVES = [torch.bfloat16, torch.float16]
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.__version__ >= "2.9"
needs_onednn = pytest.mark.skipif(not HAS_ONEDNN, reason="torch < 2.9, or without oneDNN")
DTYPES = [*HALVES, pytest.param(torch.float32, marks=needs_onednn)]
FLASH = "_scaled_dot_product_flash_attention_for_cpu"
aten = torch.ops.aten


@pytest.fixture(autouse=True, scope="module")
def _slow_processor():
    with pytest.MonkeyPatch.context() as patch:
        with unpatched():
            patch.setattr(processor, "has_fast_products", lambda _: False)
            patch.setattr(processor, "is_held_back_by_mkl", lambda: HAS_ONEDNN)
        for name, value in {"_QUERIES": 8, "_KEYS": 32, "_MAX_THREADS": 1024}.items():
            patch.setattr(onednn_attention, name, value)
        for name in ("_MIN_TOKENS", "_MIN_SCORES", "_MIN_HEAD_DIM"):
            patch.setattr(onednn_attention, name, 0)
        patch.setattr(onednn_products, "_MIN_WORK", 0)
        patch.setattr(products, "_MIN_WORK", 1)
        patch.setattr(attention, "_MIN_WORK", 1)
        yield


@contextmanager
def taken(dtype, *operators):
    """Our kernels for this dtype must take each of these operators in the block."""

    def counts():
        prefix = "kernels-cpu.float32" if dtype is torch.float32 else "kernels-cpu.half"
        return Counter({row["layer"]: row["fused"] for row in outcomes.layers() if row["rule"].startswith(prefix)})

    before = counts()
    yield
    assert set(operators) <= set(counts() - before)


def noise(rng, dtype, *shape, may_broadcast=True):
    """A tensor whose dimensions lie in a random order, and which may have gaps or repeat along one of them."""
    order, gap = rng.sample(range(len(shape)), len(shape)), rng.choice([0, 0, 3])
    tensor = torch.empty_permuted([size + gap for size in shape], order, dtype=dtype).normal_()
    tensor = tensor[tuple(map(slice, shape))]
    return tensor.narrow(order[0], 0, 1).expand(shape) if may_broadcast and shape and rng.random() < 0.15 else tensor


def assert_rounded_once(found, exact, dtype):
    assert found.dtype is dtype
    slack = 1e-5 * exact.abs().max().item()  # for sums in float32
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=slack)


def seeded(seeds, monkeypatch):
    for seed in range(seeds):
        torch.manual_seed(seed)
        monkeypatch.setattr(casts, "TILE", 3000 if seed % 2 else 1 << 22)
        monkeypatch.setattr(onednn_products, "_TILE", 300 if seed % 2 else 1 << 22)
        yield random.Random(seed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_products(name, dtype, monkeypatch):
    for rng in seeded(40, monkeypatch):
        rows, inner, columns = (rng.randint(17, 99) for _ in range(3))
        if dtype is torch.float32:
            rows, inner, columns = rng.choice([(64, 64, 64), (64, 128, 64), (128, 64, 128), (192, 128, 64)])
        batch = [rng.randint(1, 3)] * ("bmm" in name)
        shape, form = (*batch, rows, columns), rng.choice(["", ".out", "_" * ("add" in name)])
        tensors, scales = [noise(rng, dtype, *batch, rows, inner), noise(rng, dtype, *batch, inner, columns)], {}
        if "add" in name:
            addend_shape = shape if form == "_" else rng.choice([shape, (columns,), (rows, 1), ()])
            tensors.insert(0, noise(rng, dtype, *addend_shape, may_broadcast=form != "_"))
            scales = {"beta": rng.choice([0, 1, -0.5]), "alpha": rng.choice([1, 1, 0.3])}
            if not scales["beta"]:
                tensors[0][...].detach().as_strided([1], [1]).fill_(torch.nan)
        exact = getattr(torch, name)(*(tensor.double() for tensor in tensors), **scales)
        out = rng.choice([noise(rng, dtype, *shape, may_broadcast=False).fill_(torch.nan), torch.empty(0, dtype=dtype)])
        with taken(dtype, name + form):
            found = getattr(aten, name + form.strip(".out"))(*tensors, **scales, **{"out": out} if "." in form else {})
        assert found is {".out": out, "_": tensors[0]}[form] if form else found.is_contiguous()
        assert_rounded_once(found, exact, dtype)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_product_as_wide_as_a_vocabulary(has_bias):
    x, weight, bias = torch.randn(300, 64), torch.randn(20011, 64), torch.randn(20011)
    out = torch.full((300, 20011), torch.nan)
    with taken(torch.float32, "addmm.out" if has_bias else "mm.out"):
        torch.addmm(bias, x, weight.t(), out=out) if has_bias else torch.mm(x, weight.t(), out=out)
    assert_rounded_once(out, x.double() @ weight.double().t() + bias * has_bias, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention(dtype, monkeypatch):
    for rng in seeded(16, monkeypatch):
        batch, kv_heads, group, q_len, kv_len = (rng.randint(1, most) for most in (3, 3, 2, 70, 70))
        group = group if torch.__version__ >= "2.9" else 1
        sizes = [(kv_heads * group, q_len), (kv_heads, kv_len), (kv_heads, kv_len), (kv_heads * group, q_len)]
        *inputs, grad = (torch.randn(batch, seq, heads, 16, dtype=dtype).transpose(1, 2) for heads, seq in sizes)
        masks = [None, None, (q_len, kv_len), (batch, 1, 1, kv_len), (1, kv_heads * group, q_len, kv_len)]
        mask = (shape := rng.choice(masks)) and torch.randn(shape, dtype=dtype)
        if mask is not None:  # it hides some keys, and all those of some queries
            mask[(torch.rand(shape) < 0.5) | (torch.rand(*shape[:-1], 1) < 0.2)] = -torch.inf
        options = {"dropout_p": 0.0, "is_causal": rng.random() < 0.5, "scale": rng.choice([None, 0.1])}
        exact_mask = None if mask is None else mask.double()
        for name, tensors in [(FLASH, inputs), (f"{FLASH}_backward", given := [grad, *inputs])]:
            with taken(dtype, name):
                found = getattr(aten, name)(*tensors, **options, attn_mask=mask)
            exact = getattr(aten, name)(*(x.double() for x in tensors), **options, attn_mask=exact_mask)
            for ours, theirs in zip(found, exact, strict=True):
                assert ours.squeeze().stride() == theirs.squeeze().stride()
                if ours.dim() == 4 and kv_len > 1:  # with one key, the scores' gradient is all rounding error
                    assert_rounded_once(ours, theirs, dtype)
                elif ours.dim() == 3:
                    assert_rounded_once(ours, theirs, torch.float32)
            given += found


@pytest.mark.parametrize("dtype", HALVES)
def test_convolutions(dtype, monkeypatch):
    cases = []
    for rng in seeded(30, monkeypatch):
        ndim, groups, is_transposed = rng.randint(1, 3), rng.choice([1, 2, 4]), rng.random() < 0.3
        layout = rng.choice([None, {2: torch.channels_last, 3: torch.channels_last_3d}.get(ndim)])
        x = torch.randn(3, 4, *[{1: 600, 2: 20, 3: 7}[ndim]] * ndim, dtype=dtype).to(
            memory_format=layout or torch.contiguous_format
        )
        weight = torch.randn(4, 4 // groups, *[rng.randint(1, 3)] * ndim, dtype=dtype)
        leaves = [x, weight, torch.randn(4, dtype=dtype)][: rng.randint(2, 3)]
        options = {"stride": rng.randint(1, 2), "padding": 1, "dilation": rng.randint(1, 2), "groups": groups}
        run = partial(_convolve, getattr(F, f"conv{'_transpose' * is_transposed}{ndim}d"), options, rng.randint(0, 1))
        with taken(dtype, "_convolution", "convolution_backward"):
            found = run(leaves)
        for ours, exact in zip(found, run([leaf.double() for leaf in leaves]), strict=True):
            assert_rounded_once(ours, exact, dtype)
        cases.append((run, leaves, found))
    with unpatched():
        for run, leaves, found in cases:
            assert found[0].stride() == run(leaves, with_gradients=False)[0].stride()


def _convolve(function, options, frozen, leaves, with_gradients=True):
    leaves = [leaf.detach().requires_grad_(n >= frozen) for n, leaf in enumerate(leaves)]
    output = function(*leaves, **options)
    grad = (torch.arange(output.numel()) % 7 - 3).view(output.shape).to(output.dtype)
    return [output, *(torch.autograd.grad(output, leaves[frozen:], grad) if with_gradients else ())]


def test_bad_calls_raise_torchs_own_errors():
    x, integers = torch.ones(8, 8, dtype=torch.bfloat16), torch.ones(8, 8, dtype=torch.int32)
    calls = [
        lambda: x @ x[:7], lambda: x @ x.float(), lambda: torch.mm(x[0], x), lambda: torch.bmm(x, x),
        lambda: torch.addmm(x[:7], x, x), lambda: torch.addmm(x.float(), x, x), lambda: x[:1].clone().addmm_(x, x),
        lambda: torch.mm(x, x, out=integers), lambda: torch.bmm(x[None], x.expand(2, 8, 8)),
        lambda: x.float() @ x[:7].float(), lambda: F.conv1d(x[None], x[..., None].float()),
    ]  # fmt: skip

    def message(call):
        with pytest.raises((RuntimeError, IndexError)) as caught:
            call()
        return str(caught.value)

    found = list(map(message, calls))
    with unpatched():
        assert found == list(map(message, calls))


def test_sparse_meta_and_empty_tensors_and_decoding_are_left_to_torch():
    x, before = torch.eye(8, dtype=torch.bfloat16), outcomes.layers()
    assert torch.equal(x.to_sparse() @ x, x)
    assert (x.to("meta") @ x.to("meta")).is_meta
    assert torch.equal(x[:, :0] @ x[:0], x * 0)
    assert torch.equal(F.linear(x[:1], x), x[:1])
    assert sum(row["fused"] for row in outcomes.layers()) == sum(row["fused"] for row in before)


def test_an_undefined_gradient_passes_through():
    class Drop(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda *_: None)

    x = torch.ones(1, 8, 8, 8, dtype=torch.bfloat16, requires_grad=True)
    for output in (F.scaled_dot_product_attention(x, x, x), x @ x, F.conv2d(x, x)):
        assert torch.autograd.grad(Drop.apply(output).sum(), x, allow_unused=True) == (None,)


def _encoder_step(layer, x, dtype=torch.bfloat16):
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
        output = layer(x)
    return output, *torch.autograd.grad(output.sin().sum(), list(layer.parameters()))


def test_autograd_and_dispatch_modes_see_what_they_see_in_stock():
    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, activation="gelu"), torch.randn(24, 2, 32)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    def save(tensor):
        seen.append((tensor.dtype, tensor.shape))
        return tensor

    with taken(torch.bfloat16, "mm", "addmm", FLASH, f"{FLASH}_backward"):
        seen = ours = []
        with Recorder(), torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            found = _encoder_step(layer, x)
    with unpatched(), Recorder(), torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")
        seen = []
        expected = _encoder_step(layer, x)
    assert ours == seen
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(found, expected, strict=True))


def test_the_encoder_layers_fast_path():
    layer, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 24, 32)
    with torch.inference_mode(), taken(torch.float16, "_addmm_activation"):
        torch.testing.assert_close(layer(x), layer.half()(x.half()).float(), rtol=0, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [300, 1 << 22])
def test_compiled(tile, monkeypatch):
    monkeypatch.setattr(casts, "TILE", tile)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(24, 24, 1), nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True))
    x = torch.randn(3, 24, 32)
    with taken(torch.bfloat16, "mm.out", "_convolution", "convolution_backward", FLASH, f"{FLASH}_backward"):
        found = _encoder_step(torch.compile(model, dynamic=True, fullgraph=True), x)
    assert all((a - b).norm() < 0.05 * b.norm() for a, b in zip(found, _encoder_step(model, x), strict=True))


def test_torch_compile_does_not_trace_the_kernels_where_it_runs_code_as_it_is():
    layer, graphs = nn.Linear(32, 32).bfloat16(), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    def step(x):
        for _ in range(2):  # a break inside a loop makes it give up this frame, but not the frames that this one calls
            x = torch.mm(x, layer.weight)
            torch._dynamo.graph_break()

    with taken(torch.bfloat16, "mm"):
        step(torch.randn(32, 32).bfloat16())
    assert not graphs


class _Allocations(torch.profiler.profile):
    def __init__(self):
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)

    def largest(self):
        return max(event.nbytes() for event in self.profiler.kineto_results.events())


@pytest.mark.parametrize("dtype", DTYPES[::2])
def test_no_temporary_is_as_large_as_a_weight_or_the_scores(dtype, monkeypatch):
    monkeypatch.setattr(casts, "TILE", 1 << 12)
    monkeypatch.setattr(onednn_products, "_TILE", 1 << 12)
    monkeypatch.setattr(onednn_attention, "_QUERIES", 32)
    monkeypatch.setattr(onednn_attention, "_KEYS", 128)
    x, weight, grad = (torch.ones(shape, dtype=dtype) for shape in [(64, 128), (4096, 128), (64, 4096)])
    with taken(dtype, "mm", "addmm_"), _Allocations() as allocations:
        weight.addmm_(grad.T, x), grad @ weight
    assert 0 < allocations.largest() <= weight.nbytes // 4
    if dtype is torch.float32:  # half precision ends in this kernel too
        query = torch.ones(1, 1, 512, 8, requires_grad=True)
        with _Allocations() as allocations:
            F.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
        assert 0 < allocations.largest() <= 512 * 512 // 4


@needs_onednn
def test_any_number_of_tokens_needs_few_of_onednns_kernels(monkeypatch):
    monkeypatch.setattr(primitives, "_shapes", set())
    layer, rng = nn.Linear(64, 80), random.Random(0)
    for seed in range(40):
        monkeypatch.setattr(onednn_products, "_TILE", 300 if seed % 2 else 1 << 22)
        x = torch.randn(rng.randint(128, 700), 64, requires_grad=True)
        grad = torch.randn(len(x), 80)
        with taken(torch.float32, "addmm", "mm"):
            found = [output := layer(x), *torch.autograd.grad(output, [x, layer.weight], grad)]
        x, grad, weight = x.double(), grad.double(), layer.weight.double()
        for ours, exact in zip(found, [x @ weight.T + layer.bias, grad @ weight, grad.T @ x], strict=True):
            assert_rounded_once(ours, exact, torch.float32)
    assert 0 < len(primitives._shapes) <= 30  # of 120
    monkeypatch.setattr(primitives, "_MAX_SHAPES", known := len(primitives._shapes))
    x = torch.randn(16, 64)
    assert_rounded_once(layer(x), x.double() @ weight.T + layer.bias, torch.float32)
    assert len(primitives._shapes) == known


@needs_onednn
@pytest.mark.skipif(torch.cpu._is_amx_tile_supported(), reason="with AMX, stock rounds too, and the rule is off")
def test_float32_keeps_all_its_bits_at_any_precision_setting():
    x = torch.full((128, 128), 1 + 2**-23)
    for precision in ("high", "medium", "highest"):
        torch.set_float32_matmul_precision(precision)
        with taken(torch.float32, "mm"):
            assert torch.equal(x @ torch.eye(128), x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_spread_as_in_stock(dtype):
    def results(dtype, spoiled, value):
        torch.manual_seed(0)
        tensors = torch.randn(4, 1, 1, 64, 64)
        tensors[spoiled, 0, 0, 40, 3] = value
        *inputs, grad = (x.to(dtype).requires_grad_() for x in tensors)
        output = F.scaled_dot_product_attention(*inputs, is_causal=True)
        found = [inputs[0][0, 0] @ inputs[1][0, 0], output, *torch.autograd.grad(output, inputs, grad)]
        return torch.cat([x.isfinite().flatten() for x in found])

    cases = [(spoiled, value) for spoiled in range(4) for value in (torch.nan, torch.inf, -torch.inf)]
    found = {case: results(dtype, *case) for case in cases}
    with unpatched():
        assert all(torch.equal(found[case], results(torch.float32, *case)) for case in cases)


@pytest.mark.needs("torch>=2.8")
def test_grouped_products():
    x, weights = torch.randn(64, 32).bfloat16().requires_grad_(), torch.randn(3, 32, 16).bfloat16().requires_grad_()
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key("aten::_grouped_mm", "CPU"):
        pytest.skip("this torch has no grouped product for the CPU")
    grad = torch.randn(64, 16).bfloat16()
    with taken(torch.bfloat16, "mm.out"):
        output = torch._grouped_mm(x, weights, offs=torch.tensor([24, 24, 64], dtype=torch.int32))
        found = [output, *torch.autograd.grad(output, [x, weights], grad)]
    x, weights = x.double(), weights.double()
    output = torch.cat([x[:24] @ weights[0], x[24:] @ weights[2]])
    for ours, exact in zip(found, [output, *torch.autograd.grad(output, [x, weights], grad.double())], strict=True):
        assert_rounded_once(ours, exact, torch.bfloat16)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", DTYPES[::2])
def test_transforms_subclasses_threads_and_forks(dtype):
    x, weight = (torch.randint(-1, 2, (64, 64)).to(dtype) for _ in range(2))  # all these sums are exact
    exact, calls = (x.double() @ weight.double()).to(dtype), []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    def double_backward():
        a, b = torch.zeros_like(x).requires_grad_(), weight.clone().requires_grad_()
        grad = torch.zeros_like(x).requires_grad_()
        return torch.autograd.grad(torch.autograd.grad(a @ b, a, grad, create_graph=True), grad, x)[0]

    def in_threads():
        with ThreadPoolExecutor(4) as pool:
            return torch.stack(list(pool.map(torch.mm, [x] * 32, [weight] * 32))).double().mean(0).to(dtype)

    # Before the threads: one that is ending holds a lock of MKL's, on which a fork would spin for ever.
    if not (child := os.fork()):
        torch.set_num_threads(1)
        os._exit(not torch.equal(x @ weight, exact))
    assert os.waitpid(child, 0)[1] == 0
    ways = [
        lambda: torch.vmap(torch.matmul, (0, None))(x.view(4, 16, 64), weight).view(64, 64),
        lambda: torch.func.jvp(lambda a: a @ weight, (weight,), (x,))[1],
        lambda: torch.func.functionalize(torch.mm)(x, weight),
        lambda: torch.jit.trace(lambda a: a @ weight, -x)(x),
        lambda: torch._neg_view(-x) @ weight,
        lambda: torch.inference_mode()(torch.mm)(x, weight),
        double_backward,
        in_threads,
    ]
    for way in ways:
        with taken(dtype, "mm"):
            assert torch.equal(way(), exact)
    with taken(dtype, "mm"), torch.device("meta"):
        assert torch.equal(x @ weight, exact)
    with taken(dtype, "mm"):
        assert type(torch.mm(x.as_subclass(Logged), weight)) is Logged
    assert calls == ["mm"]
    with FakeTensorMode() as mode:
        assert (mode.from_tensor(x) @ mode.from_tensor(weight)).shape == exact.shape


@pytest.mark.filterwarnings("ignore")
def test_the_scripts_own_kernel_is_not_bypassed():
    x = torch.ones(64, 64, dtype=torch.bfloat16)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", lambda left, _right: left * 7, "CPU")
        assert torch.equal(x @ x, x * 7)


@needs_onednn
@pytest.mark.parametrize(
    "sign",
    [
        lambda: torch.autocast("cuda"),
        lambda: nn.Linear(4, 4).half(),
        lambda: nn.Linear(4, 4, dtype=torch.bfloat16),
        lambda: nn.Linear(300, 300),
        lambda: F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 8, 8).half()),
    ],
    ids=["autocast", "converted", "half", "large", "attention"],
)
def test_the_kernels_step_aside_for_a_tiny_model_until_a_sign_of_other_work(sign, monkeypatch):
    def is_registered_after_many_products():
        for _ in range(300):
            assert torch.equal(x @ x, x)
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")

    x = torch.eye(8)
    with unpatched():
        monkeypatch.setattr(threading, "enumerate", list)  # the test's timeout is a thread
    nn.Linear(8, 8).to("cuda")
    assert not is_registered_after_many_products()
    sign()
    assert is_registered_after_many_products()
    with taken(torch.float16, "mm"):
        x.half() @ x.half()


@needs_onednn
@pytest.mark.parametrize("threads", [1, 2])
def test_the_kernels_step_aside_inside_generate_if_no_other_thread_runs(threads, monkeypatch):
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread()] * threads)
    monkeypatch.setattr(decoding, "_CALLS", 20)
    model, registered = tiny_model().half().eval(), []
    is_registered = partial(torch._C._dispatch_has_kernel_for_dispatch_key, "aten::mm", "BackendSelect")
    model.register_forward_pre_hook(lambda *_: registered.append(is_registered()))
    with taken(torch.float16, "mm"):
        model.generate(token_ids(1), min_new_tokens=5, max_new_tokens=5)
    assert registered == [True] * 3 + [threads > 1] * 2
    assert is_registered()


@pytest.mark.parametrize("factor", [1, torch.nan, pytest.param(1.1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", DTYPES[::2])
def test_check_finds_a_fault_and_stock_takes_over(dtype, factor, monkeypatch):
    model = nn.Sequential(nn.Conv1d(32, 32, 1), nn.TransformerEncoderLayer(64, 2, 64, dropout=0.0, batch_first=True))
    step, x = partial(_encoder_step, model, dtype=dtype), torch.randn(2, 32, 64)
    convolve, multiply, store = torch._convolution, primitives.on_onednn, onednn_attention._Head.store
    with unpatched():
        expected = step(x)
        autopatch.activate(check=True)
        if dtype is torch.float32:
            monkeypatch.setattr(primitives, "on_onednn", lambda *a: multiply(*a) * (factor if len(a[0]) >= 64 else 1))
            monkeypatch.setattr(onednn_attention._Head, "store", lambda head, to, x: store(head, to, x * factor))
        else:
            monkeypatch.setattr(casts, "widen", lambda tensor: tensor.float() * factor)
            monkeypatch.setattr(torch, "_convolution", lambda *args: convolve(*args) * factor)
        found, checks = step(x), autopatch.status()["checks"]
        autopatch.deactivate()
    assert factor == 1 or all(map(torch.equal, found, expected))
    prefix, *names = ["float32"] if dtype is torch.float32 else ["half", "convolutions"]
    failed = {entry["rule"]: bool(entry["mismatch"]) for entry in checks if f"cpu.{prefix}" in entry["rule"]}
    assert failed == {f"kernels-cpu.{prefix}-{name}": factor != 1 for name in ("products", "attention", *names)}
