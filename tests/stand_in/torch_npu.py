"""A stand-in for torch_npu: an "npu" device whose tensors have a shape and a place, and no values.

It shows where things are sent and which of torch.npu's functions get called, and nothing about an NPU.
"""

import os
import sys
import types

# As the real package does: torch must not load this module again while it is importing torch.
_autoload = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
import torch  # noqa: E402
from npu_operators import npu_fused_infer_attention_score, npu_fusion_attention, npu_rms_norm  # noqa: E402, F401
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend  # noqa: E402

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = _autoload
__version__ = "0+standin"
calls = []
npu = sys.modules["torch_npu.npu"] = types.ModuleType("torch_npu.npu")


def autoload():
    pass


def _provide(name, result=None):
    def function(*args, **kwargs):
        calls.append(" ".join([name, *map(str, args), *map(str, kwargs.values())]))
        return result

    setattr(npu, name, function)


_count = int(os.environ.get("STAND_IN_NPUS", 1))
for _name in ("init", "set_device", "synchronize", "manual_seed_all", "get_device_capability", "empty_cache"):
    _provide(_name)
_provide("memory_allocated", 123)
npu.is_available = npu.is_initialized = npu.is_bf16_supported = lambda: _count > 0
npu.device_count = lambda: _count
npu.current_device = lambda: 0
npu._is_in_bad_fork = lambda: False
npu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
npu.Stream, npu.NPUGraph = type("Stream", (), {}), type("NPUGraph", (), {})
npu.default_generators = ("the npu's generator",)
_setup_privateuseone_for_python_backend("npu", npu)

_kernels = torch.library.Library("aten", "IMPL")


def _empty(size, *_stride, dtype=None, **_options):
    return torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.get_default_dtype())


_kernels.impl("empty.memory_format", _empty, "PrivateUse1")
_kernels.impl("empty_strided", _empty, "PrivateUse1")
_kernels.impl("copy_", lambda self, _source, _non_blocking=False: self, "PrivateUse1")

torch.distributed.Backend.register_backend("hccl", torch.distributed.ProcessGroupGloo, devices=["npu"])
