"""Mixed precision that was asked for on CUDA."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.patches import context
from autopatch.patches.arguments import Function
from autopatch.patches.torch import callers

# Elsewhere torch saves and restores each device's autocast state, and "cuda" must stay apart.
_ACT_FOR_THE_USER = ("torch.amp.autocast_mode", "torch.cuda.amp.autocast_mode")


def context_manager(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def __init__(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            module = callers.calling_module()
            if not callers.is_torch(module) or module in _ACT_FOR_THE_USER:
                device_type = target
                if dtype is None and not torch.is_autocast_enabled(target):
                    dtype = torch.get_autocast_dtype("cuda")  # float16, where the CPU would take bfloat16
        original(self, device_type, dtype, *args, **kwargs)

    return __init__


def state(original: Function) -> Function:
    """The getters and setters. Their device comes first, and is CUDA when left out."""
    called_by_script, target = callers.script_test(), context.device()

    @wraps(original)
    def access(*args: Any, **kwargs: Any) -> Any:
        if called_by_script():
            device = kwargs.pop("device_type", "cuda")
            if args and isinstance(args[0], str):
                device, args = args[0], args[1:]
            args = (target if device == "cuda" else device, *args)
        return original(*args, **kwargs)

    return access


def gpu_dtype(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def get() -> Any:
        return torch.get_autocast_dtype(target if torch.is_autocast_enabled(target) else "cuda")

    return get
