"""Maps the older calls around CUDA's history of allocations, which scripts such as Megatron-LM's still make."""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context


def with_older_arguments(original: Function) -> Function:
    """Converts the form of ``_record_memory_history`` that starts with a bool, which torch_npu lacks."""
    older = inspect.signature(torch.cuda.memory._record_memory_history_legacy)

    @wraps(original)
    def _record_memory_history(enabled: Any = "all", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(enabled, bool):
            return original(enabled, *args, **kwargs)
        bound = older.bind(enabled, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        of_events = "alloc" if given["trace_alloc_record_context"] else "state"
        return original(
            "all" if enabled else None,
            context=of_events if given["record_context"] else None,
            stacks="all" if given["record_context_cpp"] else "python",
            max_entries=given["trace_alloc_max_entries"],
        )

    return _record_memory_history


def out_of_memory_observers(_torch: ModuleType) -> None:
    """Makes an observer of CUDA's allocator watch the NPU's. On a CPU, the system ends a process without notice."""
    is_npu = context.device() == "npu"

    def attach(observer: Function) -> None:
        if is_npu:
            torch_npu = sys.modules["torch_npu"]
            torch_npu.npu.init()
            torch_npu._C._npu_attach_out_of_memory_observer(observer)

    context.assign(torch._C, "_cuda_attach_out_of_memory_observer", attach)
