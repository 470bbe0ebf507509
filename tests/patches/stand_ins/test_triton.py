"""Programs that define Triton kernels: on the stand-in, or on the real Triton if that is installed."""

import pytest

from autopatch import AutopatchError

pytestmark = pytest.mark.patched
KERNELS = """
import triton
import triton.language as tl
from triton.language.extra.libdevice import rsqrt

DEVICE = triton.runtime.driver.active.get_active_torch_device()
IS_CUDA = triton.runtime.driver.active.get_current_target().backend == "cuda"
SCALE: tl.constexpr = tl.constexpr(2)
DTYPES = {"half": tl.float16, "float": tl.float32}

@triton.jit
def plain(x, BLOCK: tl.constexpr, DTYPE: tl.constexpr = tl.float32):
    tl.store(x, rsqrt(tl.load(x)) * SCALE)

configs = [triton.Config({"BLOCK": 2**n}, num_warps=n) for n in (2, 4, 8)]

@triton.autotune([config for config in configs if config.kwargs["BLOCK"] * config.num_warps > 16], key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
@triton.jit(do_not_specialize=["n"])
def tuned(x: tl.pointer_type(tl.int64), n: tl.int32, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    pass
"""


@pytest.fixture
def kernels(project, monkeypatch):
    monkeypatch.syspath_prepend(project.write({"own_kernels.py": KERNELS}).folder)
    import own_kernels

    return own_kernels


def test_only_a_launch_is_an_error_and_it_names_the_kernel(target, kernels):
    import torch

    x = torch.ones(4, device=kernels.DEVICE)
    assert x.device.type == target.name and not kernels.IS_CUDA and len(kernels.tuned.configs) == 2
    with pytest.raises(AutopatchError, match=r'device-triton.*"plain" \(.*own_kernels.py:11\) was launched'):
        kernels.plain[(1,)](x, BLOCK=4)
    with pytest.raises(AutopatchError, match=r'"tuned" \(.*own_kernels.py:17\)'):
        kernels.tuned[lambda meta: (1,)](x, 4)


def test_host_arithmetic(kernels):
    import triton

    assert kernels.SCALE.value == 2 and kernels.SCALE * 3 == 6
    assert [triton.next_power_of_2(n) for n in (0, 1, 2, 3, 64, 65)] == [0, 1, 2, 4, 64, 128]
    assert [triton.cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_still_works(kernels, backend):
    import torch
    from torch.utils._triton import has_triton

    def function(x):
        return x.sin() * kernels.triton.cdiv(5, 2)

    x = torch.randn(4)
    torch.testing.assert_close(torch.compile(function, backend=backend)(x), x.sin() * 3)
    assert not has_triton.__wrapped__()
