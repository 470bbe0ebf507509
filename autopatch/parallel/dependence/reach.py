"""Reads a module's code without running it, to find what it may call outside torch and the trusted libraries.

A dry run cannot say that, as it stops at the first operator that mixes tokens.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from autopatch.parallel.dependence.callers import PASS_THROUGH

_NEUTRAL = frozenset({*PASS_THROUGH, *sys.stdlib_module_names, "numpy"}) - {"__main__"}


def _package(name: object) -> str:
    return str(name).partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _captured(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents


def named_by(function: FunctionType) -> list[Any]:
    """Returns the globals that a function names, and the values in its closure and its defaults."""
    named = [function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__]
    return [*named, *_captured(function), *(function.__defaults__ or ())]


def foreign_code(module: nn.Module, libraries: Collection[str]) -> list[Any]:
    """Returns the foreign classes, functions and extensions that the module's ``forward`` may use, children aside.

    An autograd function counts as foreign wherever it is from, as it may hand its tensors to compiled code.
    """
    trusted, kinds = {*_NEUTRAL, *libraries}, type(module).__mro__
    homes = {kind.__module__ for kind in kinds if _package(kind.__module__) not in _NEUTRAL}
    found: list[Any] = [kind for kind in kinds if _package(kind.__module__) not in trusted]

    def attributes(name: str) -> list[Any]:
        return [vars(owner)[name] for owner in (module, *kinds) if name in vars(owner)]

    pending, seen = attributes("forward"), set()
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, nn.Module):
            continue
        seen.add(id(value))
        if isinstance(value, partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, MethodType | staticmethod | classmethod):
            pending.append(value.__func__)
        elif isinstance(value, FunctionType):
            home = value.__globals__.get("__name__")  # a wrapper takes the __module__ of what it wraps
            is_foreign = _package(home) not in trusted
            found += [value] * is_foreign
            if is_foreign or home in homes:
                pending += named_by(value)
                pending += [item for name in _names(value.__code__) for item in attributes(name)]
            else:  # a library's helper, which may be a decorator
                pending += filter(callable, _captured(value))
        elif isinstance(value, ModuleType):
            found += [value] * (_package(value.__name__) not in trusted)
        elif isinstance(value, type) and issubclass(value, torch.autograd.Function):
            found += [value] * (_package(value.__module__) not in _NEUTRAL)
        elif callable(value):
            found += [value] * (_package(getattr(value, "__module__", None) or "builtins") not in trusted)
    return found
