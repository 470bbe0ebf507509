"""Makes DeepSpeed use its accelerator for the chosen device."""

from __future__ import annotations

import os
from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context

_VARIABLE = "DS_ACCELERATOR"


def chosen_device(original: Function) -> Function:
    """Names the accelerator. DeepSpeed would take the NPU wherever torch_npu is installed."""
    target, is_chosen = context.device(), False

    @wraps(original)
    def get_accelerator() -> Any:
        nonlocal is_chosen
        if not is_chosen:
            is_chosen = True
            if target == "cpu" or os.environ.get(_VARIABLE, "cuda") == "cuda":
                context.assign_entry(os.environ, _VARIABLE, target)
            elif os.environ[_VARIABLE] == "cpu":
                from autopatch.patches import host_training

                host_training.chose_host(f"{_VARIABLE}=cpu", "Unset that variable.")
        return original()

    return get_accelerator


def has_float16(self: Any) -> bool:
    return True


def no_shared_memory_operator() -> None:
    return None


def any_device_rank(original: Function) -> Function:
    @wraps(original)
    def _set_distributed_vars(self: Any, args: Any) -> Any:
        return original(self, None if getattr(args, "device_rank", 0) is None else args)

    return _set_distributed_vars
