"""Tracks which part of a context-parallel model is running, and restores that when a checkpoint recomputes it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import whole

_current: ContextVar[Scope | None] = ContextVar("autopatch_scope", default=None)


class Scope:
    """A part of a model call. Subclasses mark the parts that are split; a plain ``Scope`` runs on whole sequences."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with whole.keeping_shards():
                yield
        finally:
            _current.reset(token)

    def recompute(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a checkpointed function again, in the scope that its forward pass had."""
        with self.entered():
            return function(*args, **kwargs)


def current() -> Scope | None:
    """Returns the innermost scope, or None outside any scope and under ``torch.compile``."""
    return None if torch.compiler.is_compiling() else _current.get()


def restore_scope_in_recomputation(original: Function) -> Function:
    """Wraps ``torch.utils.checkpoint.checkpoint``, so that recomputation has the scope of the forward pass."""

    @wraps(original)
    def checkpoint(function: Any = None, *args: Any, **kwargs: Any) -> Any:
        if function is not None:
            return original(_in_current_scope(function), *args, **kwargs)
        decorator = original(*args, **kwargs)  # from torch 2.14 on, checkpoint() without a function is a decorator
        return lambda inner: wraps(inner)(lambda *given, **named: decorator(_in_current_scope(inner))(*given, **named))

    return checkpoint


def _in_current_scope(function: Function) -> Function:
    if (scope := current()) is None:
        return function

    def in_scope(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if current() is scope else scope.recompute(function, *args, **kwargs)

    return in_scope
