"""For tests of transformers under ``patched(stock=True)``: tiny models on the run's device, and the comparison."""

import os
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import transformers
from packaging.version import Version
from torch.utils._pytree import tree_flatten

from patched import IS_STOCK
from stock import on_stock
from sweeps import tiny
from sweeps.common import outcomes

DEVICE = os.environ.get("AUTOPATCH_DEVICE", "cpu")
FUSED = ""  # in place of a reason for stock code
KERNELS = ["--enable=kernels-transformers"]


def model(*args, **kwargs):
    return tiny.model(*args, **kwargs).to(DEVICE)


def batch(*args, **kwargs):
    inputs = tiny.batch(*args, **kwargs)
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in inputs.items()}


def is_before(release):
    return Version(transformers.__version__) < Version(release)


def attention_function(name, eager=None):
    """What a layer would call. Before transformers 5.1, only a model's own eager function is found."""
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    if name == "eager" and is_before("5.1"):
        pytest.skip("needs transformers>=5.1")
    return registry[name] if is_before("5.1") else registry.get_interface(name, eager)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3)).to(DEVICE)


def gradients(built, loss):
    built.zero_grad()
    loss.backward()
    return loss.detach(), torch.cat([value.grad.flatten() for value in built.parameters() if value.grad is not None])


@contextmanager
def reported(rule, *expected):
    """Under autopatch, the block's calls of this rule must end in exactly these ways."""
    before = outcomes()
    yield
    found = {reason for name, reason in outcomes() - before if name == rule}
    if not IS_STOCK:
        assert found == set(expected)


def join_the_ranks():
    if not IS_STOCK:
        torch.distributed.init_process_group("nccl", timeout=timedelta(seconds=120))
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def assert_agree(found, expected, tolerance=2e-5):
    """Tensors and plain values, in any nesting. Each tensor's error is relative to its norm."""
    (found, layout), (expected, expected_layout) = tree_flatten(found), tree_flatten(expected)
    assert layout == expected_layout
    for index, (one, other) in enumerate(zip(found, expected, strict=True)):
        if not torch.is_tensor(other):
            assert one == other, f"result {index}"
            continue
        assert (one.dtype, one.shape) == (other.dtype, other.shape), f"result {index}"
        one, other = one.detach().cpu().double(), other.detach().double()
        assert torch.equal(one.isnan(), other.isnan()), f"result {index} differs in its NaNs:\n{one}\n{other}"
        error, size = (one - other).nan_to_num().norm().item(), other.nan_to_num().norm().item()
        assert error <= tolerance * size, f"result {index}:\n{one}\n{other}"


def same_as_stock(*results, tolerance=2e-5):
    """At most once in a test."""
    assert_agree(results, on_stock(results), tolerance)
