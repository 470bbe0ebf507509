"""Detects whether the torch functions that a kernel replaces are still stock, that is, unmodified.

A script may change what torch computes, to simulate quantisation for example. A kernel would skip that change.
"""

from __future__ import annotations

from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch

_OWNERS = {"torch": torch, "F": torch.nn.functional, "Tensor": torch.Tensor, "nn.Linear": torch.nn.Linear}
_reason_in_forward = ""


class Replaced:
    """Watches the functions of the given names in ``torch``, ``torch.nn.functional``, ``Tensor`` and ``nn.Linear``."""

    def __init__(self, *names: str) -> None:
        places = [(label, name) for label, owner in _OWNERS.items() for name in names if hasattr(owner, name)]
        self._labels = [f"{label}.{name}" for label, name in places]
        self._owners, self._names = [_OWNERS[label] for label, _ in places], [name for _, name in places]
        self._stock: list[Any] = []

    def why_changed(self) -> str:
        """Says why a kernel may not replace these functions, or returns "" if it may."""
        functions = list(map(getattr, self._owners, self._names))
        if functions != self._stock:
            for label, name, function in zip(self._labels, self._names, functions, strict=True):
                if not _is_stock(function, name):
                    return f"other code has replaced {label}"
            self._stock = functions
        return why_function_mode()


def why_function_mode() -> str:
    """Says which active ``TorchFunctionMode`` may change values, or returns "" if none may."""
    global _reason_in_forward
    # Modes are off in backward, where activation checkpointing must still repeat the forward pass's choice.
    if torch._C._current_graph_task_id() == -1:
        modes = torch.overrides._get_current_function_mode_stack()
        foreign = [type(mode).__name__ for mode in modes if not _changes_no_value(type(mode))]
        _reason_in_forward = f"it ran under {foreign[0]}, a function mode" if foreign else ""
    return _reason_in_forward


def _changes_no_value(mode: type) -> bool:
    return mode.__module__.startswith(("autopatch.", "torch.utils._device")) and not hasattr(mode, "needs_stock")


def _is_stock(function: Any, name: str) -> bool:
    if not isinstance(function, FunctionType):
        is_native = isinstance(function, BuiltinFunctionType | MethodDescriptorType | WrapperDescriptorType)
        return is_native and function.__name__ == name
    package = function.__globals__.get("__name__", "").partition(".")[0]  # functools.wraps does not copy this
    if package == "autopatch":
        rule = getattr(function, "_autopatch_rule", None)
        inner = getattr(function, "__wrapped__", None)
        return getattr(rule, "built_in", True) and (inner is None or _is_stock(inner, name))
    if package == "deepspeed":  # ZeRO-3's F.linear computes the same, and only saves its weight in another way
        return (name, function.__name__) == ("linear", "zero3_linear_wrap")
    return package == "torch_npu" or (package == "torch" and function.__name__.strip("_") == name.strip("_"))
