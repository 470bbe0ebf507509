"""MindSpore by itself, on the CPU. The oracle is NumPy."""

import os
from contextlib import contextmanager, suppress

import pytest

import workers
from patched import IS_CHILD
from stock import fails_on_stock

if IS_CHILD:  # only the child's environment has these
    import datasets
    import mindspore as ms
    import numpy as np
    from mindspore import mint, nn, ops

    import rotary_cases

    F32, BF16, RNG = ms.float32, ms.bfloat16, np.random.default_rng(0)

    class Compiled(nn.Cell):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Dense(4, 4), mint.nn.Linear(4, 4)

        def plain(self, x):
            y = mint.nn.functional.linear(mint.matmul(self.first(x), x), x) @ x.matmul(self.second(x))
            return y.masked_scatter(x > 0, x)

        @ms.jit
        def construct(self, x):
            return self.plain(x)


pytestmark = pytest.mark.patched(
    environment="mindspore", options=["--strict"], env={"AUTOPATCH_DEVICE": "auto"}, stock=True
)


@pytest.fixture(autouse=True)
def drained():
    """An operator that failed in the background would raise in the next test."""
    yield
    for _ in range(3):
        with suppress(Exception):
            ms.common.api._pynative_executor.sync()


def tensor(dtype, *shape):
    return ms.Tensor(RNG.normal(size=shape), F32).to(dtype)


def array(x):
    return x.float().asnumpy().astype(np.float64)


def close(found, expected, dtype):
    assert found.dtype == dtype
    np.testing.assert_allclose(array(found), expected, rtol=1e-5 if dtype == F32 else 2**-8, atol=1e-6)


@fails_on_stock("should be same as")
def test_linear():
    for first, second in ((F32, BF16), (BF16, F32)):
        for bias in (None, tensor(F32, 5), tensor(BF16, 5)):
            x, weight = tensor(first, 3, 4), tensor(second, 5, 4)
            expected = array(x) @ array(weight).T + (0 if bias is None else array(bias))
            close(mint.nn.functional.linear(x, weight, bias), expected, second)
            of_x, of_weight = ms.grad(lambda x, w, b=bias: ops.dense(x, w, b).float().sum(), (0, 1))(x, weight)
            close(of_x, np.ones((3, 5)) @ array(weight), first)
            close(of_weight, np.ones((5, 3)) @ array(x), second)


@fails_on_stock("should be same as")
def test_layers():
    for first, second in ((F32, BF16), (BF16, F32)):
        x, weight, bias = tensor(first, 2, 3, 4), tensor(second, 5, 4), tensor(second, 5)
        for layer in (mint.nn.Linear(4, 5, True, weight, bias, second), nn.Dense(4, 5, weight, bias, dtype=second)):
            close(layer(x), array(x) @ array(weight).T + array(bias), second)
    assert array(nn.Dense(4, 50, activation="relu")(x)).min() == 0


@fails_on_stock("should be same as")
def test_matmul():
    for function in (mint.matmul, ops.matmul, ms.Tensor.matmul, lambda a, b: a @ b):
        for first, second in ((F32, BF16), (BF16, F32)):
            a, b = tensor(first, 3, 4), tensor(second, 4, 2)
            close(function(a, b), array(a) @ array(b), first)
            gradient = ms.grad(lambda b, a=a, function=function: function(a, b).float().sum())(b)
            close(gradient, array(a).T @ np.ones((3, 2)), second)


@fails_on_stock("Unsupported data type")
def test_masked_scatter():
    for dtype in (ms.float16, BF16):
        x, source, mask = tensor(dtype, 4), tensor(dtype, 2), ms.Tensor([True, False, True, False])
        close(x.masked_scatter(mask, source), [array(source)[0], array(x)[1], array(source)[1], array(x)[3]], dtype)
        close(ms.grad(lambda x, s=source, m=mask: x.masked_scatter(m, s).float().sum())(x), [0, 1, 0, 1], dtype)


@fails_on_stock("needs CANN")
def test_rotary_of_mindspeed():
    rotates(rotary_cases.mindspeed_operator())


def rotates(operator):
    for *arrays, mode, expected in rotary_cases.cases():
        close(operator(*map(ms.Tensor, arrays), mode), expected, F32)


@contextmanager
def scatter_kernel_of_cann():
    """The CPU has no kernel at all. This one has the limit of CANN 8.5."""
    from mindspore.common._register_for_tensor import tensor_operator_registry as registry

    def kernel(x, dim, index, source):
        if not index.is_contiguous():
            raise RuntimeError("the index is not contiguous")
        values = x.asnumpy().copy()
        np.add.at(values, (index.asnumpy(), np.arange(index.shape[1])), source.asnumpy())
        return x.copy_(ms.Tensor(values))

    real, registry.inplace_scatter_add = registry.inplace_scatter_add, kernel
    try:
        yield
    finally:
        registry.inplace_scatter_add = real


@fails_on_stock("not contiguous")
def test_scatter_add():
    x, index = mint.zeros((2, 3)), ms.Tensor([[1], [1]]).broadcast_to((2, 3))
    with scatter_kernel_of_cann():
        x.scatter_add_(0, index, mint.ones((2, 3)))
    close(x, [[0] * 3, [2] * 3], F32)


def test_jit_still_compiles():
    cell, x = Compiled(), tensor(F32, 4, 4)
    np.testing.assert_allclose(array(cell(x)), array(cell.plain(x)), atol=1e-4)


def test_mixed_precision_is_as_it_was():
    layer = nn.Dense(4, 4).to_float(ms.float16)
    assert layer(tensor(BF16, 2, 4)).dtype == ms.float16


@fails_on_stock("the workers hang")
def test_workers_that_use_mindspore():
    array(tensor(F32, 300, 300) @ tensor(F32, 300, 300))
    rows = datasets.Dataset.from_dict({"n": [1, 2, 3, 4]})
    work = lambda row: {"sum": float((mint.ones((300, 300)) * row["n"]).sum()), "pid": os.getpid()}  # noqa: E731
    with workers.patience(30):
        mapped = rows.map(work, num_proc=2)
    assert list(mapped["sum"]) == [9e4, 18e4, 27e4, 36e4] and os.getpid() not in mapped["pid"]


@fails_on_stock("InplaceMaskedScatter unregistered")
def test_masked_scatter_in_place():
    x = tensor(BF16, 2)
    x.masked_scatter_(ms.Tensor([True, True]), ms.Tensor([1, 2], F32).to(BF16))
    close(x, [1, 2], BF16)


@fails_on_stock("RotaryPositionEmbedding unregistered")
def test_rotary():
    rotates(ops.rotary_position_embedding)
