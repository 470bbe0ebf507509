"""Maps the profiling of CUDA to the chosen device, with the calls that signal Nsight."""

from __future__ import annotations

import re
from functools import partial, wraps
from typing import Any, NoReturn

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.arguments import editing
from autopatch.patches.torch import callers, capture, runtime
from autopatch.patches.torch.names import map_device


def with_cuda_by_default(original: Function) -> Function:
    kinds = torch.profiler.ProfilerActivity
    return editing(original, activities=lambda given: given or [kinds.CPU, kinds.CUDA])


def timed_by_events(original: Function) -> Function:
    """Makes the profiler time each operator with a pair of NPU events, which works on every torch_npu."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if not (kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda"):
            return original(self, *args, **kwargs)  # type: ignore[no-any-return]
        original(self, *args, **{**kwargs, "use_device": "npu", "use_cpu": True})
        if self.enabled:
            self.profiler_kind = torch.autograd.ProfilerState.KINETO_PRIVATEUSE1_FALLBACK  # type: ignore[attr-defined]
            self.kineto_activities = {torch.profiler.ProfilerActivity.CPU}

    return __init__


def on_the_cpu(original: Function) -> Function:
    """Makes a profiler that is asked for CUDA's activity record the CPU's operators, which are the device's."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda":
            kwargs.update(use_device=None, use_cpu=True)
        original(self, *args, **kwargs)

    return __init__


def by_cpu_column(original: Function) -> Function:
    """Makes a table or an export that names one of the device's columns use the CPU's."""

    def edit(column: Any) -> Any:
        return re.sub("cuda|device", "cpu", column) if isinstance(column, str) else column

    return editing(original, sort_by=edit, metric=edit)


def timeline_device(original: Function) -> Function:
    return editing(original, device_str=partial(map_device, target=context.device()))


def not_enabled(original: Function) -> Function:
    return editing(original, enabled=lambda _: False)


def marker(original: Function) -> Function:
    """Wraps one of NVTX's marks, or ``torch.cuda.profiler.start`` or ``stop``."""
    switch = {"start": capture.start, "stop": capture.stop}.get(original.__name__)
    return wraps(original)(lambda: switch()) if switch else runtime.marker(original)


class _CudaRuntime:
    """Stands in for ``torch.cuda.cudart()``. It starts and stops the profiler, and other calls raise."""

    def cudaProfilerStart(self) -> int:
        capture.start()
        return 0

    def cudaProfilerStop(self) -> int:
        capture.stop()
        return 0

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise runtime.unmappable(f"torch.cuda.cudart().{name}", "device-torch.cudart", context.device())


def cudart(original: Function) -> Function:
    called_by_script = callers.script_test()

    @wraps(original)
    def library() -> Any:
        return _CudaRuntime() if called_by_script() else original()

    return library


def check_error(original: Function) -> Function:
    @wraps(original)
    def check(res: Any) -> None:
        if res != 0:
            original(res)

    return check
