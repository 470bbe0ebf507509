"""Runs each check twice: on the CPU before autopatch starts, then under it. What the two runs return must agree."""

import os
import warnings
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from unittest import SkipTest

import tiny
import torch
import transformers
from packaging.version import Version
from torch.utils._pytree import tree_flatten

import autopatch

DEVICE = os.environ.get("AUTOPATCH_DEVICE", "cpu")
FUSED = ""
_is_patched = False


def is_patched():
    return _is_patched


def device():
    return DEVICE if _is_patched else "cpu"


def model(*args, **kwargs):
    return tiny.model(*args, **kwargs).to(device())


def batch(*args, **kwargs):
    inputs = tiny.batch(*args, **kwargs)
    return {name: value.to(device()) if torch.is_tensor(value) else value for name, value in inputs.items()}


def is_before(release):
    return Version(transformers.__version__) < Version(release)


def attention_function(name, eager=None):
    """What a layer would call. Before transformers 5.1, only a model's own eager function is found."""
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    if name == "eager" and is_before("5.1"):
        raise SkipTest("needs transformers>=5.1")
    return registry[name] if is_before("5.1") else registry.get_interface(name, eager)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3)).to(device())


def gradients(built, loss):
    built.zero_grad()
    loss.backward()
    return loss.detach(), torch.cat([value.grad.flatten() for value in built.parameters() if value.grad is not None])


def outcomes():
    """Calls so far, by rule and by the reason for stock code."""
    counts = Counter()
    for entry in autopatch.status()["layers"] if _is_patched else ():
        for reason, calls in {FUSED: entry["fused"], **entry["stock"]}.items():
            counts[entry["rule"].partition(".")[2], reason] += calls
    return counts


@contextmanager
def reported(rule, *expected):
    """Under autopatch, the block's calls of this rule must end in exactly these ways."""
    before = outcomes()
    yield
    found = {reason for name, reason in outcomes() - before if name == rule}
    assert not _is_patched or found == set(expected), found


def within(tolerance):
    return lambda check: setattr(check, "tolerance", tolerance) or check


def start(device=DEVICE, **options):
    global _is_patched
    autopatch.activate(device=device, enable=["kernels-transformers"], log="quiet", **options)
    _is_patched = True


def quietly():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def _compare(check, expected):
    if isinstance(expected, Exception):
        raise expected
    (found, layout), (expected, expected_layout) = tree_flatten(check()), tree_flatten(expected)
    assert layout == expected_layout
    for index, (one, other) in enumerate(zip(found, expected, strict=True)):
        if not torch.is_tensor(other):
            assert one == other, f"result {index}: {one} and {other}"
            continue
        assert (one.dtype, one.shape) == (other.dtype, other.shape), f"result {index}: {one.dtype} {one.shape}"
        one, other = one.detach().cpu().double(), other.detach().double()
        limit = getattr(check, "tolerance", 2e-5) * other.nan_to_num().norm()
        assert torch.equal(one.isnan(), other.isnan()), f"result {index} differs in its NaNs"
        assert (one - other).nan_to_num().norm() <= limit, f"result {index}: {(one - other).norm() / other.norm()}"


def run(namespace, cp=None):
    import checks  # not at the top: the sweep is started without tests/ on the path

    quietly()
    comparisons = {}
    for name, check in list(namespace.items()):
        if name.startswith("check_") and os.environ.get("ONLY", "") in name:
            try:
                expected = check()
            except Exception as error:
                expected = error
            comparisons[name] = partial(_compare, check, expected)
    start(cp=cp)
    if cp:
        torch.distributed.init_process_group("nccl", timeout=timedelta(seconds=120))
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    checks.run(comparisons)
