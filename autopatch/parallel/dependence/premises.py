"""Snapshots what a proof about some code assumes: its modules, their settings, and the globals that it reads.

A proof is reused for as long as the snapshots compare equal. ``libraries`` names the trusted packages, of which less is
recorded.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_MAX_ITEMS = 64  # the items of a longer container are ignored


def _summary(value: Any, names: Collection[str], depth: int = 3) -> Any:
    """Returns a value that is equal for values that code would treat alike. Of attributes, it keeps only ``names``."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return Tensor
    if isinstance(value, nn.Module) or not depth:
        return type(value)
    inner = partial(_summary, names=names, depth=depth - 1)
    if isinstance(value, partial | MethodType):
        return _summary(value.func if isinstance(value, partial) else value.__func__, names, depth)
    if isinstance(value, FunctionType):
        cells = value.__closure__ if names else None
        return value.__code__, *(inner(cell.cell_contents) for cell in cells or () if "empty" not in repr(cell))
    if isinstance(value, list | tuple | set | dict):
        items = value.values() if isinstance(value, dict) else value
        return (type(value), *map(inner, items)) if len(value) <= _MAX_ITEMS else type(value)
    attributes = getattr(value, "__dict__", {})
    kind = id(value) if isinstance(value, type | ModuleType) else type(value)
    return kind, *(inner(attributes[name]) for name in names if name in attributes)


def _is_switch(value: Any) -> bool:
    """Says whether an attribute is a flag or a name. Libraries also keep counters, which change at each step."""
    return isinstance(value, bool | str) or (type(value) is list and all(type(item) is str for item in value))


def of_modules(modules: Iterable[nn.Module], libraries: Collection[str]) -> list[Any]:
    """Returns a snapshot of each module's identity, ``forward``, training mode and attributes."""
    snapshot: list[Any] = []
    for module in modules:
        attributes, kind = vars(module), type(module)
        snapshot += id(module), kind, kind.forward, _summary(attributes.get("forward"), ()), module.training
        is_library = kind.__module__.partition(".")[0] in ("torch", *libraries)
        names = () if is_library else getattr(kind.forward, "__code__", of_modules.__code__).co_names
        for name in attributes.keys() - _OF_EVERY_MODULE:
            if not is_library or _is_switch(attributes[name]) or type(attributes[name]) is FunctionType:
                snapshot.append((name, _summary(attributes[name], names)))
    return snapshot


def of_code(code: Mapping[CodeType, dict[str, Any]], libraries: Collection[str]) -> list[Any]:
    """Returns a snapshot of the globals that ``code`` names. It maps each function that ran to its globals."""
    snapshot = []
    for function, scope in code.items():
        names = function.co_names
        if str(scope.get("__name__")).partition(".")[0] in ("torch", *libraries):
            snapshot += [scope[name] for name in names if type(scope.get(name)) is FunctionType]
        else:
            snapshot += [_summary(scope[name], names) for name in names if name in scope]
    return snapshot


def of_arguments(values: Iterable[Any]) -> tuple[Any, ...]:
    """Returns a snapshot of a call's arguments, without the values of tensors."""
    return tuple(_summary(value, ()) for value in values)
