"""Tracks which part of a context-parallel model is running, and restores that when a checkpoint recomputes it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.parallel.split import Split
from autopatch.patches import compiling, whole

if TYPE_CHECKING:
    from autopatch.patches.transformers.context_parallel.tokens import Tokens

_current: ContextVar[Scope | None] = ContextVar("autopatch_scope", default=None)
_split_scopes: set[object] = set()  # one entry for each that any thread is in
_is_splitting = False  # whether there is any. torch.compile can guard on a global, but not on a context variable.


class Scope:
    """A part of a model call. Subclasses mark the parts that are split; a plain ``Scope`` runs on whole sequences."""

    @property
    def keeps_shards(self) -> bool:
        """Whether per-token functions of a ``Whole`` stay on its shard here."""
        return type(self) is not Scope

    @contextmanager
    def entered(self) -> Iterator[None]:
        global _is_splitting
        token, entry = _current.set(self), object()
        if type(self) is not Scope:
            _split_scopes.add(entry)
            _is_splitting = True
        try:
            with whole.keeping_shards(self.keeps_shards, has_heads=type(self) is CallScope):
                yield
        finally:
            _current.reset(token)
            _split_scopes.discard(entry)
            _is_splitting = bool(_split_scopes)

    def recompute(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a checkpointed function again, in the scope that its forward pass had."""
        with self.entered():
            return function(*args, **kwargs)


class CallScope(Scope):
    """The scope of a model's own code in a split call: what runs before, between and after the layers."""

    def __init__(self, call: Any, tokens: Tokens) -> None:
        self.call, self.tokens = call, tokens

    @property
    def keeps_shards(self) -> bool:
        return not self.call.why_ends_are_whole


def is_traced() -> bool:
    """Says whether ``torch.compile`` is tracing a part of a split call, whose graphs must not hold a collective."""
    return torch.compiler.is_compiling() and _is_splitting


def current() -> Scope | None:
    """Returns the innermost scope, or None. ``torch.compile`` gets a graph break, or None outside split calls."""
    if not torch.compiler.is_compiling():
        return _current.get()
    return compiling.outside_graphs(_read_current)() if _is_splitting else None


def _read_current() -> Scope | None:
    return _current.get()


def restore_scope_in_recomputation(original: Function) -> Function:
    """Wraps ``torch.utils.checkpoint.checkpoint``, so that recomputation has the scope of the forward pass."""

    def in_scope(run: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_splitting and (torch.compiler.is_compiling() or current() is None):
            return run(function, *args, **kwargs)
        return compiling.outside_graphs(_checkpoint)(run, function, *args, **kwargs)

    @wraps(original)
    def checkpoint(function: Any = None, *args: Any, **kwargs: Any) -> Any:
        if function is not None:
            return in_scope(original, function, *args, **kwargs)
        decorator = original(*args, **kwargs)  # from torch 2.14 on, checkpoint() without a function is a decorator

        def run(inner: Function, /, *given: Any, **named: Any) -> Any:
            return decorator(inner)(*given, **named)

        return lambda inner: wraps(inner)(lambda *given, **named: in_scope(run, inner, *given, **named))

    return checkpoint


class _Shard(NamedTuple):
    """What a checkpoint keeps of a ``Whole``."""

    values: Tensor
    split: Split
    dim: int
    is_wary: bool

    def joined(self) -> Tensor:
        return whole.joined(self.values, self.split, self.dim, is_wary=self.is_wary)


def _taken_apart(value: Any) -> Any:
    if whole.is_sharded(value) and value.sharding is not None:
        return _Shard(whole.shard_of(value, *value.sharding), *value.sharding, value.memory.is_wary)
    return tuple(map(_taken_apart, value)) if type(value) is tuple else value


def _put_together(value: Any) -> Any:
    if isinstance(value, _Shard):
        return value.joined()
    return tuple(map(_put_together, value)) if type(value) is tuple else value


def _checkpoint(run: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls ``run(function, ...)``, which is a checkpoint, with the function bound to the current scope.

    Each pass gets its own ``Whole`` for each among the arguments. Had one been gathered since the forward pass, the
    recomputation would run on whole sequences what had run on shards, and save other tensors.
    """
    if (scope := current()) is None:
        return run(function, *args, **kwargs)
    bound: dict[str, Any] = {}
    if type(function) is partial:  # transformers gives a layer its keyword arguments in this way
        function, bound = partial(function.func, *function.args), function.keywords
    function, bound = compiling.as_now(function), {name: _taken_apart(value) for name, value in bound.items()}
    parts = list(map(_taken_apart, args))
    # The checkpoint itself must hold the shards, since it may detach or offload them.
    forms = [part._replace(values=None) if isinstance(part, _Shard) else None for part in parts]  # type: ignore[arg-type]

    def on_wholes(*given: Any, **named: Any) -> Any:
        given = tuple(x if form is None else form._replace(values=x) for x, form in zip(given, forms, strict=True))
        named = {name: _put_together(value) for name, value in {**bound, **named}.items()}
        return function(*map(_put_together, given), **named)

    def in_scope(*given: Any, **named: Any) -> Any:
        return on_wholes(*given, **named) if current() is scope else scope.recompute(on_wholes, *given, **named)

    shards = [part.values if isinstance(part, _Shard) else part for part in parts]
    return run(compiling.outside_graphs(in_scope), *shards, **{name: _taken_apart(x) for name, x in kwargs.items()})
