"""Finds the code that called an operator, and watches what the traced code learns without one: values and sizes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopatch.parallel.dependence.shadows import TOKENS, NotPerToken, Shadows, union

Place = tuple[CodeType, int]  # a line of code: the function and the line number
# Packages whose frames are skipped in the search for an operator's caller.
PASS_THROUGH = ("torch", "torch_npu", "autopatch", "wrapt", "einops", "contextlib")
_HOST_READS = ("tolist", "numpy", "__array__", "__repr__", "__format__", "__dlpack__", "__reduce_ex__")
LENGTH = "what it does depends on the length of its input"


class _Tracker(Protocol):
    """Declares the part of ``tracker.Tracker`` that is used here."""

    is_paused: bool
    shadows: Shadows

    def paused(self) -> AbstractContextManager[None]: ...
    def is_library(self) -> bool: ...
    def note_host_read(self, is_library: bool, /) -> None: ...
    def note_token_slice(self, *, is_all: bool) -> None: ...


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def nearest() -> FrameType:
    """Returns the innermost frame outside torch, autopatch and the other packages that only pass calls on."""
    frame = sys._getframe()
    while frame.f_back and package_of(frame) in PASS_THROUGH:
        frame = frame.f_back
    return frame


def place() -> Place:
    """Returns the line of model code that is running."""
    frame = nearest()
    return frame.f_code, frame.f_lineno


class _SeqLen(int):
    """The sequence length, or a number derived from it. It differs on a shard, so it is safe only in shapes.

    It raises ``NotPerToken`` if the traced code compares it with a constant above 1, takes a remainder, or divides it
    unevenly.
    """

    __hash__ = int.__hash__


def _compared(name: str) -> Callable[[int, Any], Any]:
    def compare(self: int, other: Any) -> Any:
        is_internal = package_of(sys._getframe(1)) in PASS_THROUGH
        if not is_internal and isinstance(other, int | float) and not isinstance(other, _SeqLen) and other > 1:
            raise NotPerToken(LENGTH)
        return getattr(int, name)(self, other)

    return compare


def _derived(name: str) -> Callable[[int, Any], Any]:
    def derive(self: int, other: Any) -> Any:
        if name == "__mod__" or (name == "__floordiv__" and isinstance(other, int) and int(self) % other):
            raise NotPerToken(LENGTH)
        result = getattr(int, name)(self, other)
        return _SeqLen(result) if type(result) is int else result

    return derive


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_SeqLen, f"__{_name}__", _compared(f"__{_name}__"))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "mod"):
    setattr(_SeqLen, f"__{_name}__", _derived(f"__{_name}__"))


class HostAccessMode(TorchFunctionMode):
    """Sees what reaches Python without a dispatched operator: values (``tolist``, ``numpy``) and sizes."""

    needs_stock = True  # turns autopatch's kernels off, as they would hide the operators that they replace

    def __init__(self, tracker: _Tracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracker, name = self._tracker, getattr(function, "__name__", "")
        name = getattr(getattr(function, "__self__", None), "__name__", "") if name == "__get__" else name
        if tracker.is_paused:
            return function(*args, **kwargs or {})
        if name in _HOST_READS:
            with tracker.paused():
                if union(tracker.shadows.of(args[0])) & TOKENS:
                    tracker.note_host_read(tracker.is_library())
                return function(*args, **kwargs or {})
        if name == "__getitem__" or name == "__setitem__":
            self._check_slices(args[0], args[1])
        output = function(*args, **kwargs or {})
        if name not in ("size", "shape", "numel") or nearest() is not _above_modes() or tracker.is_library():
            return output
        return torch.Size(map(self._tagged, output)) if isinstance(output, torch.Size) else self._tagged(output)

    def _tagged(self, size: int) -> int:
        return _SeqLen(size) if self._tracker.shadows.is_token_sized(size) else size

    def _check_slices(self, tensor: Tensor, key: Any) -> None:
        """Reports a slice of the token dimension with a constant bound.

        torch dispatches no operator for a slice that covers the whole dimension, as ``[:, :4096]`` does on a few
        tokens.
        """
        parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
        for index, part in enumerate(parts):
            if isinstance(part, slice) and {type(part.start), type(part.stop)} & {int} and part != slice(0, None):
                dim = index - len(parts) if any(earlier is ... for earlier in parts[:index]) else index
                if dim < tensor.dim() and self._tracker.shadows.is_token_sized(tensor.size(dim)):
                    self._tracker.note_token_slice(is_all=len(range(tensor.size(dim))[part]) == tensor.size(dim))


def _above_modes() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_name == "__torch_function__" or package_of(frame) == "autopatch"):
        frame = frame.f_back
    return frame
