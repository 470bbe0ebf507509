"""A stand-in for torch_npu: an "npu" device whose tensors live in host memory and run on the CPU's kernels.

It shows that tensors and calls go to the right place, and that operators are called as the vendor documents them.
It shows nothing of Ascend's rounding, speed or range of operators.

STAND_IN_NPUS    how many devices there are (8)
STAND_IN_CANN    the version of CANN (8.5.0)
STAND_IN_VENDOR  the unpacked torch-npu wheel, whose schemas and shape functions then check each operator call
STAND_IN_CALLS   a file to which each process appends ``operator_calls`` at exit, as a line of JSON
"""

import os

# As the real package does: torch must not load this module again while it is importing torch.
_switch = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
import torch  # noqa: E402

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = _switch

from . import _aten, _autocast, _hccl, _native, _operators, npu, utils  # noqa: E402, F401
from ._contract import operator_calls  # noqa: E402, F401

__version__ = "2.13.0"

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
_native.start(npu.device_count())
_aten.register()
_autocast.register()
_hccl.register()
globals().update(_operators.register())


def _autoload():
    pass
