"""Builds the outermost function of each patch, which counts calls and has the original's name and attributes."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from autopatch.base.types import Function
from autopatch.table.rules import Rule


class Tally:
    """Counts how often a rule's code ran. ``calls`` is None for a class or a value, whose uses cannot be counted."""

    def __init__(self) -> None:
        self.calls: int | None = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Leaves the count out of a pickle, so that a cache key made by pickling a patch does not change with it."""
        return Tally, ()


def counter(tally: Tally) -> Callable[[], None]:
    def count() -> None:
        tally.calls += 1  # type: ignore[operator]

    return count


def forwarder(_patched: Function, _count: Callable[[], None]) -> Function:
    """Returns a function of the same kind as ``_patched`` (plain, generator or coroutine) that counts and calls it."""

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


def with_metadata(forwarding: Any, function: Function, original: Any, rule: Rule) -> Function:
    """Returns a copy of the function ``forwarding`` that has the name, docstring and attributes of ``original``."""
    name = getattr(original, "__name__", None)
    # Each patch has a code object of its own, since compilers and profilers keep their records by code object.
    code = forwarding.__code__.replace(co_name=name if isinstance(name, str) else "patched")
    # A tool that reads a replacement's source may look its names up in the outermost function.
    names = getattr(function, "__globals__", globals()) if rule.action == "replace" else globals()
    patch = types.FunctionType(code, names, closure=forwarding.__closure__)
    functools.update_wrapper(patch, function)
    if isinstance(original, type):
        functools.update_wrapper(patch, original, updated=())
    elif callable(original):
        _copy_attributes(patch, original)
    vars(patch).update(__wrapped__=function, _autopatch_rule=rule)
    return patch


def _copy_attributes(patch: Any, original: Any) -> None:
    for name in ("__module__", "__name__", "__qualname__", "__doc__", "cache_clear", "cache_info"):
        if getattr(original, name, None) is not None:
            setattr(patch, name, getattr(original, name))
    if isinstance(original, types.FunctionType):
        patch.__dict__ = {**vars(original), **vars(patch)}
