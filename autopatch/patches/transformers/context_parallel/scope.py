"""Where in a split model the running code is. A checkpoint's second pass must be in the same place as its first."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch

from autopatch.patches.arguments import Function

_current: ContextVar[Scope | None] = ContextVar("autopatch_scope", default=None)


class Scope:
    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def current() -> Scope | None:
    return None if torch.compiler.is_compiling() else _current.get()


def kept_for_recomputation(original: Function) -> Function:
    @wraps(original)
    def checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
        if (scope := current()) is None:
            return original(function, *args, **kwargs)

        def in_scope(*inner_args: Any, **inner_kwargs: Any) -> Any:
            if current() is scope:
                return function(*inner_args, **inner_kwargs)
            with scope.entered():
                return function(*inner_args, **inner_kwargs)

        return original(in_scope, *args, **kwargs)

    return checkpoint
