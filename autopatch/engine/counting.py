"""The outermost function of each patch: it counts calls, and looks like the function it took over from."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from autopatch._gate import GATE
from autopatch.base.errors import RuleProblem
from autopatch.hardware import devices
from autopatch.table.rules import Rule

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)


def at_trace_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes torch.compile run a function while it traces, and take the result as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


class Tally:
    """How often a rule's code ran; ``None`` for a class or a value, which is not called through us."""

    def __init__(self) -> None:
        self.calls: int | None = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Caches hash a patch with all that it holds, as datasets does, and the count is no part of what it does."""
        return Tally, ()


def counted(function: Any, original: Any, rule: Rule, tally: Tally) -> Any:
    if not isinstance(function, _FUNCTIONS):
        if rule.check:
            raise RuleProblem('"check" compares calls of a function. For a class, make its forward the target.')
        tally.calls = None
        return function

    # Traced like any other function, a counter would force a new compilation for each call.
    @at_trace_time
    def count() -> None:
        tally.calls += 1  # type: ignore[operator]

    @at_trace_time
    def count_unless_repeated() -> bool:
        repeated = _is_called_back(sys._getframe(1))
        tally.calls += not repeated  # type: ignore[operator]
        return repeated

    runs = _checked(function, original, rule.name) if rule.check and is_checking() else function
    # Mapping a device or mending operands twice does no harm, so those rules are spared the check.
    if rule.target.parts[0] == "torch" and callable(original) and rule.family not in ("device", "compat"):
        patch = _once_only(runs, original, count_unless_repeated)
    else:
        patch = _forwarder(runs, count)
    name = getattr(original, "__name__", None)
    # A code object for each patch, since torch.compile keeps its cache and its limits there.
    code = patch.__code__.replace(co_name=name if isinstance(name, str) else "patched")
    # TorchScript reads a replacement's source, but looks its names up in the outermost function.
    names = getattr(function, "__globals__", globals()) if rule.action == "replace" else globals()
    patch = types.FunctionType(code, names, closure=patch.__closure__)
    functools.update_wrapper(patch, function)
    if isinstance(original, type):
        functools.update_wrapper(patch, original, updated=())
    elif callable(original):
        _take_on(patch, original)
    vars(patch).update(__wrapped__=function, _autopatch_rule=rule)
    vars(patch).pop("__prepare_scriptable__", None)
    # TorchScript gets the stock code of one of our fixes, which changes no result that stock can give.
    scripted = original if rule.family == "compat" else function
    if rule.action == "wrap" and _has_fixed_arguments(scripted):
        vars(patch)["__prepare_scriptable__"] = functools.partial(_without_wrapped, scripted)
    return patch


def is_checking() -> bool:
    return GATE.session is not None and bool(GATE.session.table.options.check)


def _checked(_patched: Callable[..., Any], _original: Callable[..., Any], _rule: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch" not in sys.modules or "torch" in GATE.loading or devices.adapter():
            return _patched(*args, **kwargs)
        from autopatch.checks.calls import approves

        return (_patched if approves(_rule, _patched, _original, args, kwargs) else _original)(*args, **kwargs)

    return call


def _forwarder(_patched: Callable[..., Any], _count: Callable[[], None]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        _count()
        return _patched(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Any:
        _count()
        return (yield from _patched(*args, **kwargs))

    async def wait(*args: Any, **kwargs: Any) -> Any:
        _count()
        return await _patched(*args, **kwargs)

    return (
        generate if inspect.isgeneratorfunction(_patched) else wait if inspect.iscoroutinefunction(_patched) else call
    )


def _once_only(_patched: Callable[..., Any], _original: Callable[..., Any], _is_repeat: Callable[[], bool]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return (_original if _is_repeat() else _patched)(*args, **kwargs)

    return call


def _is_called_back(patch: types.FrameType) -> bool:
    """A torch function hands a tensor subclass, or a mode, its own public name to call: that is the patch."""
    frame, depth, in_protocol = patch.f_back, 0, False
    while frame is not None and (in_protocol or depth < 12):
        if frame.f_code is patch.f_code:
            return in_protocol
        in_protocol = in_protocol or frame.f_code.co_name == "__torch_function__"
        frame, depth = frame.f_back, depth + 1
    return False


def _take_on(patch: Any, original: Any) -> None:
    for name in ("__module__", "__name__", "__qualname__", "__doc__", "cache_clear", "cache_info"):
        if getattr(original, name, None) is not None:
            setattr(patch, name, getattr(original, name))
    if isinstance(original, types.FunctionType):
        patch.__dict__ = {**vars(original), **vars(patch)}


def _has_fixed_arguments(function: Any) -> bool:
    variable = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    return type(function) is types.FunctionType and not function.__code__.co_flags & variable


def _without_wrapped(function: Any) -> types.FunctionType:
    """For TorchScript, which would follow ``__wrapped__`` and quietly compile the original instead."""
    return types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
