"""Redirects ``torch.autocast("cuda")``, and autocast's getters and setters, to the chosen device."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.base.compiling import at_trace_time
from autopatch.base.types import Device, Function
from autopatch.patches import context
from autopatch.patches.torch import callers
from autopatch.patches.torch.cpu import autocast_operators, sides
from autopatch.patches.torch.kernels import small_models

_stock_dtype, _stock_set_dtype = torch.get_autocast_dtype, torch.set_autocast_dtype
_stock_enabled = torch.is_autocast_enabled
# Only these modules of torch pass on the user's device. The others save and restore each device's autocast state, so
# their "cuda" must not be mapped.
_PASS_ON_USER_DEVICE = ("torch.amp.autocast_mode", "torch.cuda.amp.autocast_mode")


def _dtype_on(target: Device) -> torch.dtype:
    """Returns the autocast dtype. Outside autocast it is CUDA's default, float16, and not the CPU's bfloat16."""
    return _stock_dtype(target if _stock_enabled(target) else "cuda")


def _set_dtype(target: Device, dtype: torch.dtype) -> None:
    _stock_set_dtype(target, dtype)
    if not _stock_enabled(target):  # it is also the default of the next autocast("cuda")
        _stock_set_dtype("cuda", dtype)


def context_manager(original: Function) -> Function:
    """Wraps ``autocast.__init__`` to map "cuda" to the chosen device, with CUDA's default dtype."""
    target, called_by_script = context.device(), callers.script_test()

    @at_trace_time
    def stands_for_cuda(name: str) -> bool:
        """Says whether this "cpu" would be "cuda" on a GPU, as in ``autocast(x.device.type)``."""
        return sides.of_device(name) is not sides.Side.HOST and bool(sides.script.has_used_cuda)

    @wraps(original)
    def __init__(self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        if device_type == target == "cpu" and called_by_script() and stands_for_cuda(device_type):
            device_type = "cuda"
        if isinstance(device_type, str) and device_type.partition(":")[0] == "cuda":
            module = callers.calling_module()
            if not callers.is_torch(module) or module in _PASS_ON_USER_DEVICE:
                device_type, dtype = target, dtype or _dtype_on(target)
                if target == "cpu" and kwargs.get("enabled", args[0] if args else True):
                    autocast_operators.follow_cuda()
        if device_type == "cpu" and kwargs.get("enabled", args[0] if args else True):
            small_models.stay()
        original(self, device_type, dtype, *args, **kwargs)

    return __init__


def state(original: Function) -> Function:
    """Wraps a getter or setter of autocast's state. Its first argument is the device type, "cuda" by default."""
    called_by_script, target = callers.script_test(), context.device()

    @wraps(original)
    def access(*args: Any, **kwargs: Any) -> Any:
        if called_by_script():
            device = kwargs.pop("device_type", "cuda")
            if args and isinstance(args[0], str):
                device, args = args[0], args[1:]
            if device == "cuda" and original.__name__ == "set_autocast_dtype":
                _set_dtype(target, *args, **kwargs)
                return None
            args = (target if device == "cuda" else device, *args)
        return original(*args, **kwargs)

    return access


def set_gpu_dtype(original: Function) -> Function:
    called_by_script, target = callers.script_test(), context.device()

    @wraps(original)
    def set_dtype(dtype: torch.dtype) -> None:
        if called_by_script():
            _set_dtype(target, dtype)
        else:
            original(dtype)

    return set_dtype


def current_dtype(original: Function) -> Function:
    called_by_script, target = callers.script_test(), context.device()

    @wraps(original)
    def get(*args: Any, **kwargs: Any) -> Any:
        if (*args, *kwargs.values()) in ((), ("cuda",)) and called_by_script():
            return _dtype_on(target)
        return original(*args, **kwargs)

    return get
