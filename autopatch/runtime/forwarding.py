"""Builds a patch's outermost function so that torch.compile, TorchScript, tensor subclasses and ``--check`` work."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from autopatch._gate import GATE
from autopatch.base.compiling import at_trace_time
from autopatch.base.types import Function
from autopatch.engine import counting
from autopatch.hardware import devices
from autopatch.runtime import checking
from autopatch.table.rules import Rule


def make_patch(function: Function, original: Any, rule: Rule, tally: counting.Tally) -> Function:
    """Returns what is installed in place of ``original``, for a rule whose code has made ``function``."""
    runs = _checked(function, original, rule.name) if rule.check and checking.is_on() else function
    # Traced like any other function, a counter would force a new compilation for each call.
    if rule.target.parts[0] == "torch" and callable(original) and not rule.traits.idempotent:
        outermost = _once_only(runs, original, at_trace_time(_counter_of_first_calls(tally)))
    else:
        outermost = counting.forwarder(runs, at_trace_time(counting.counter(tally)))
    patch = counting.with_metadata(outermost, function, original, rule)
    vars(patch).pop("__prepare_scriptable__", None)
    scripted = original if rule.traits.torchscript == "stock" else function
    if rule.action == "wrap" and _has_fixed_arguments(scripted):
        vars(patch)["__prepare_scriptable__"] = functools.partial(_without_wrapped, scripted)
    elif scripted is original and hasattr(original, "__prepare_scriptable__"):  # it is another rule's patch
        vars(patch)["__prepare_scriptable__"] = original.__prepare_scriptable__
    return patch


def _checked(_patched: Function, _original: Function, _rule: str) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch" not in sys.modules or "torch" in GATE.loading or devices.adapter():
            return _patched(*args, **kwargs)
        approved = checking.approves(_rule, _patched, _original, args, kwargs)
        return (_patched if approved else _original)(*args, **kwargs)

    return call


def _once_only(_patched: Function, _original: Function, _is_repeat: Callable[[], bool]) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        return (_original if _is_repeat() else _patched)(*args, **kwargs)

    return call


def _counter_of_first_calls(tally: counting.Tally) -> Callable[[], bool]:
    def is_repeat() -> bool:
        repeated = _is_called_back(sys._getframe(1))
        tally.calls += not repeated  # type: ignore[operator]
        return repeated

    return is_repeat


def _is_called_back(patch: types.FrameType) -> bool:
    """Says whether ``__torch_function__`` is calling a patch from inside a call of that same patch.

    A torch function passes its public name, which is now the patch, to a tensor subclass or mode, which calls it.
    """
    frame, depth, in_protocol = patch.f_back, 0, False
    while frame is not None and (in_protocol or depth < 12):
        if frame.f_code is patch.f_code:
            return in_protocol
        in_protocol = in_protocol or frame.f_code.co_name == "__torch_function__"
        frame, depth = frame.f_back, depth + 1
    return False


def _has_fixed_arguments(function: Any) -> bool:
    variable = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    return type(function) is types.FunctionType and not function.__code__.co_flags & variable


def _without_wrapped(function: Any) -> types.FunctionType:
    """Copies a function for TorchScript, which would follow ``__wrapped__`` and quietly compile the original."""
    return types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
