"""torch's operators under --enable compat-operators. The oracle is float64."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import limits
import rotary_cases
from stock import fails_on_stock

pytestmark = [pytest.mark.patched(options=["--enable=compat*"], stock=True), pytest.mark.xdist_group("compat")]
F32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def agrees(function, operands, dtype):
    """The result is rounded once, and so is each gradient."""
    wide = [None if x is None else x.detach().double().requires_grad_() for x in operands]
    found, expected = function(*operands), function(*wide)
    assert found.dtype == dtype
    assert_close(found, expected.to(dtype))
    upstream = torch.randn(found.shape).to(dtype)
    found.backward(upstream)
    expected.backward(upstream.double())
    for narrow, exact in zip(operands, wide, strict=True):
        if narrow is not None:
            assert_close(narrow.grad, exact.grad.to(narrow.dtype))


def tensor(dtype, *shape):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


@fails_on_stock("same dtype")
def test_linear():
    rng = random.Random(0)
    for first, second in ((F32, BF16), (BF16, F32)):
        for bias in (None, F32, BF16):
            rows, inner, outer = [rng.randint(1, 4) for _ in range(rng.randint(0, 3))], rng.randint(1, 9), 5
            operands = tensor(first, *rows, inner), tensor(second, outer, inner), bias and tensor(bias, outer)
            agrees(F.linear, operands, second)
    agrees(
        lambda x, w, b: F.linear(bias=b, weight=w, input=x), (tensor(F32, 2), tensor(F32, 3, 2), tensor(BF16, 3)), F32
    )
    assert torch.nn.Linear(2, 3, dtype=BF16)(torch.ones(2)).dtype == BF16


@fails_on_stock("same dtype|expected")
def test_matmul():
    forms = torch.matmul, torch.Tensor.matmul, lambda a, b: a @ b, lambda a, b: torch.matmul(other=b, input=a)
    for function in forms:
        for first, second in ((F32, BF16), (BF16, F32)):
            for left, right in (((3, 4), (4, 2)), ((4,), (4,)), ((2, 1, 3, 4), (5, 4, 2))):
                agrees(function, (tensor(first, *left), tensor(second, *right)), first)
    out = torch.empty(0, dtype=BF16)
    assert torch.matmul(torch.ones(2, 3, dtype=BF16), torch.ones(3), out=out) is out and out.tolist() == [3, 3]


@fails_on_stock("same dtype|expected|Dynamo")
def test_compiled():
    layer = torch.nn.Linear(4, 4, dtype=BF16)
    function = torch.compile(lambda x: x @ layer(x), backend="aot_eager", fullgraph=True)
    x = torch.randn(4, 4)
    assert_close(function(x), x @ layer(x))


def test_other_calls_are_as_they_were():
    x, layer = torch.randn(4, 4), torch.nn.Linear(4, 4)
    with torch.autocast("cpu", BF16):
        assert layer(x.bfloat16()).dtype == (x @ x.bfloat16()).dtype == BF16
    for wrong in (x.half(), x.double(), x.long(), 2):
        with pytest.raises((RuntimeError, TypeError)):
            x @ wrong
    assert_close(torch.jit.script(layer)(x), layer(x))
    assert_close(torch.fx.symbolic_trace(torch.nn.Sequential(layer))(x), layer(x))


def test_a_model_trains_as_it_did():
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    ids = torch.randint(50, (2, 9))
    output = model(ids, labels=ids)
    output.loss.backward()
    assert_close(output.loss, F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))


@fails_on_stock("not contiguous")
def test_scatter_add():
    index, source = torch.tensor([[2], [0], [2]]).expand(3, 2), tensor(F32, 3, 2)
    with limits.Ascend():
        in_place = torch.zeros(3, 2).scatter_add_(0, index, source)
        copied = torch.zeros(3, 2).scatter_add(dim=0, index=index, src=source)
    for found in (in_place, copied):
        assert_close(found, torch.stack([source[1], torch.zeros(2), source[0] + source[2]]))
    assert torch.autograd.grad(in_place.sum(), source)[0].eq(1).all()


@fails_on_stock("no half-precision")
def test_masked_scatter():
    for dtype in (torch.float16, BF16):
        x, source, mask = tensor(dtype, 3, 4), tensor(dtype, 9), torch.tensor([[True], [False], [True]])
        with limits.Ascend():
            copy = x.clone()
            results = x.masked_scatter(mask, source=source), copy.masked_scatter_(mask, source)
        assert results[1] is copy
        for found in results:
            assert_close(found, torch.stack([source[:4], x[1], source[4:8]]), rtol=0, atol=0)
            of_x, of_source = torch.autograd.grad(found.sum(), (x, source))
            assert of_x[:, 0].tolist() == [0, 1, 0] and of_source.tolist() == [1] * 8 + [0]


@fails_on_stock("needs CANN")
def test_rotary():
    operator = rotary_cases.mindspeed_operator()
    for x, cos, sin, mode, expected in rotary_cases.cases():
        found = operator(*(torch.tensor(array).requires_grad_(array is x) for array in (x, cos, sin)), mode)
        assert_close(found, torch.tensor(expected).float())
