"""Runs the real torch_npu beside a CUDA build of torch, which is the usual build on x86-64.

torch_npu refuses to load if torch names CUDA as its accelerator, so it gets a CPU build's answer while it loads.
After that, torch itself names the NPU.
"""

import os
from pathlib import Path

import fake_cann

_autoload = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # torch must not import this module while it is half loaded
import torch  # noqa: E402

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = _autoload

__path__[:] = [os.path.join(os.environ["_FAKE_CANN_WHEEL"], "torch_npu")]
__file__ = os.path.join(__path__[0], "__init__.py")
_get_accelerator, torch._C._get_accelerator = torch._C._get_accelerator, lambda: torch.device("cpu")
fake_cann.library().fake_cann_hide_allocator_options()
try:
    exec(compile(Path(__file__).read_bytes(), __file__, "exec"))
finally:
    torch._C._get_accelerator = _get_accelerator
    fake_cann.library().fake_cann_restore_allocator_options()
