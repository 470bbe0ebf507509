"""Reads the settings ``recompute`` and ``offload``, and names the next one to try when memory runs out."""

from __future__ import annotations

import re
import sys
from enum import IntEnum
from types import ModuleType, TracebackType
from typing import Any, NamedTuple

from autopatch.base import process
from autopatch.base.errors import nearest
from autopatch.patches import context

_OUT_OF_MEMORY = re.compile(r"(CUDA|NPU|HIP)( error:)? out of memory|DefaultCPUAllocator: (can't allocate|not enough)")


class Level(IntEnum):
    none = 0
    cheap = 1
    mlp = 2
    layer = 3


class Choice(NamedTuple):
    level: Level
    is_asked_for: bool  # whether the user has set the level
    offload: bool


default = Level.none
_in_use: Choice | None = None  # the choice of the model that was built last


def cheap_by_default(_module: ModuleType) -> None:
    context.assign(sys.modules[__name__], "default", Level.cheap)


def choose(rule: str, recompute: Any, offload: Any) -> Choice:
    """Returns the choice for a model that is being built. ``recompute`` is None if the user has not set it."""
    global _in_use
    if recompute is not None and recompute not in Level.__members__:
        hint = nearest(str(recompute), Level.__members__)
        raise context.refusal(rule, f"recompute must be none, cheap, mlp or layer, not {recompute!r}.{hint}")
    if offload and context.device() == "cpu":
        context.warn("offload=true does nothing on a CPU, whose tensors are in the host's memory already.")
    level = default if recompute is None else Level[recompute]
    _in_use = Choice(level, recompute is not None, bool(offload) and context.device() != "cpu")
    return _in_use


def advise_when_out_of_memory(_module: ModuleType) -> None:
    """Adds a line below the traceback of an out-of-memory error that ends the script."""
    previous, has_accelerator = sys.excepthook, context.device() != "cpu"
    if getattr(previous, "__module__", None) == __name__:
        return

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous(kind, error, traceback)
        if _in_use is not None and _is_out_of_memory(error):
            is_on_host = not has_accelerator or isinstance(error, MemoryError) or "CPUAllocator" in str(error)
            process.say(f"out of memory. {_advice(_in_use, has_accelerator, is_on_host)}")

    context.assign(sys, "excepthook", excepthook)


def _is_out_of_memory(error: BaseException) -> bool:
    is_by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_by_type or bool(_OUT_OF_MEMORY.search(str(error)))


def _advice(choice: Choice, has_accelerator: bool, is_on_host: bool) -> str:
    if has_accelerator and is_on_host:
        cure = "without --set offload=true" if choice.offload else "with fewer DataLoader workers or processes"
        return f"It was the host's memory: try {cure}."
    if choice.level < Level.layer:
        return f"To keep fewer activations, try --set recompute={Level(choice.level + 1).name}."
    if has_accelerator and not choice.offload:
        return "To keep the activations on the host, try --set offload=true."
    return f"To split each sequence over more ranks, try --cp {2 * context.cp_size()}, or else use a smaller batch."
