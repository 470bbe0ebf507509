"""The NVML queries that loggers make, under NVML's names, for the real bindings and for their stand-in.

torch imports the bindings while it loads, so this module imports torch only when it is asked something.
"""

from __future__ import annotations

import ast
import linecache
import math
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, wraps
from types import FrameType, SimpleNamespace
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context

UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED = 1, 2, 3
_state = SimpleNamespace(users=0)


class Failure(Exception):
    """Holds one of NVML's error codes, which ``raising`` turns into the bindings' own exception."""


@dataclass(frozen=True)
class Handle:
    index: int  # NVML numbers the cards of the whole machine
    device: int | None  # torch's index, or None if this process cannot see the card


def is_initialized() -> bool:
    return bool(_state.users)


def raising(error_class: Function, query: Function) -> Function:
    @wraps(query)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (is_initialized() or query.__name__.startswith("nvmlInit")):
            raise error_class(UNINITIALIZED)
        try:
            return query(*args, **kwargs)
        except Failure as failure:
            raise error_class(failure.args[0]) from None

    return call


def _unknown(what: str, value: Any = math.nan) -> Any:
    """Raises NotSupported for a caller that handles NVML's errors. Any other gets NaN, so that training goes on."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if _handles_nvml_errors(frame.f_code.co_filename, frame.f_lineno):
            raise Failure(NOT_SUPPORTED)
        frame = frame.f_back
    context.warn(f"NVML's {what} cannot be measured on this {context.device().upper()}, and reads as {value}.")
    return value


@cache
def _handles_nvml_errors(file: str, line: int) -> bool:
    source = "".join(linecache.getlines(file))
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source if "NVMLError" in source else "")):
            if isinstance(node, ast.Try) and node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0):
                caught = " ".join(ast.unparse(handler.type) for handler in node.handlers if handler.type)
                if {"NVMLError", "NVMLError_NotSupported"} & set(re.findall(r"\w+", caught)):
                    return True
    return False


def _runtime() -> Any:
    import torch

    return torch.cuda  # which the device rules have mapped


def _cards() -> dict[int, int]:
    """Maps NVML's index of each card that this process can see to torch's."""
    import torch

    is_npu = context.device() == "npu"
    count = vars(torch)["npu"].device_count() if is_npu else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES" if is_npu else "CUDA_VISIBLE_DEVICES", "")
    listed = [int(entry) for entry in visible.split(",") if entry.strip().isdecimal()]
    if is_npu:
        return dict(zip(listed or range(count), range(count), strict=False))
    return dict.fromkeys(range(max([count - 1, *listed]) + 1), 0)  # they all mean the CPU


def nvmlInit() -> None:
    _state.users += 1


def nvmlInitWithFlags(flags: int) -> None:
    nvmlInit()


def nvmlShutdown() -> None:
    _state.users -= 1


def nvmlDeviceGetCount() -> int:
    """Returns 0 to a library, which counts NVIDIA's GPUs in order to use them."""
    return max(_cards(), default=-1) + 1 if _runtime().is_available() else 0


def nvmlDeviceGetHandleByIndex(index: int) -> Handle:
    cards = _cards()
    if not 0 <= index <= max(cards, default=-1):
        raise Failure(INVALID_ARGUMENT)
    return Handle(index, cards.get(index))


def nvmlDeviceGetIndex(handle: Handle) -> int:
    return handle.index


def nvmlDeviceGetName(handle: Handle) -> str:
    import torch

    from autopatch.patches.torch.cpu import cpu_runtime

    runtime = vars(torch)["npu"] if context.device() == "npu" else cpu_runtime
    return str(runtime.get_device_name(handle.device))


def nvmlDeviceGetMemoryInfo(handle: Handle, version: int | None = None) -> SimpleNamespace:
    if handle.device is None:
        free = total = _unknown(f"memory of card {handle.index}, which is not visible,")
    else:
        free, total = _runtime().mem_get_info(handle.device)
    return SimpleNamespace(total=total, free=free, used=total - free, **({"reserved": math.nan} if version else {}))


def nvmlDeviceGetUtilizationRates(handle: Handle) -> SimpleNamespace:
    """Returns the percentage of time that the device was busy. That of its memory bus is unknown."""
    if handle.device is not None:
        with suppress(RuntimeError):
            return SimpleNamespace(gpu=_runtime().utilization(handle.device), memory=math.nan)
    return SimpleNamespace(gpu=_unknown("utilization"), memory=math.nan)


def nvmlDeviceGetComputeRunningProcesses(handle: Handle) -> list[SimpleNamespace]:
    """Lists this process, with the memory that torch holds for it. Other processes cannot be seen."""
    used = 0 if handle.device is None else _runtime().memory_reserved(handle.device)
    return [SimpleNamespace(pid=os.getpid(), usedGpuMemory=used)] if used else []


def nvmlDeviceGetGraphicsRunningProcesses(handle: Handle) -> list[SimpleNamespace]:
    return []


def nvmlDeviceGetCpuAffinity(handle: Handle, cpuSetSize: int) -> list[int]:
    """Returns every core that this process may use, as 64-bit masks, since none is known to be nearer the device."""
    mask = sum(1 << core for core in os.sched_getaffinity(0))
    return [mask >> 64 * word & 2**64 - 1 for word in range(cpuSetSize)]


def nvmlDeviceSetCpuAffinity(handle: Handle) -> None:
    """Leaves the process on those cores."""


def _unmeasured(name: str, value: Any) -> Function:
    def query(*args: Any, **kwargs: Any) -> Any:
        return _unknown(name.partition("Get")[2], value)

    query.__name__ = name
    return query


_NUMBERS = (
    "Temperature", "TemperatureV", "TemperatureThreshold", "PowerUsage", "PowerManagementLimit", "EnforcedPowerLimit",
    "TotalEnergyConsumption", "ClockInfo", "MaxClockInfo", "FanSpeed", "PerformanceState", "PowerState",
    "PcieThroughput",
)  # fmt: skip
_UNMEASURED = {
    **{f"nvmlDeviceGet{name}": math.nan for name in _NUMBERS},
    **dict.fromkeys(("nvmlDeviceGetUUID", "nvmlSystemGetDriverVersion", "nvmlSystemGetNVMLVersion"), "N/A"),
}
QUERIES: dict[str, Function] = {
    **{name: value for name, value in globals().items() if name.startswith("nvml")},
    **{name: _unmeasured(name, value) for name, value in _UNMEASURED.items()},
}
