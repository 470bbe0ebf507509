"""Caches what is read from a mask or ``cu_seqlens`` during a block's forward pass, to save a host sync per layer."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels.memo import TensorMemo
from autopatch.patches.arguments import editing

_Result = TypeVar("_Result")
_current: ContextVar[TensorMemo | None] = ContextVar("readings", default=None)


def once(tensor: Tensor, key: Hashable, compute: Callable[[], _Result]) -> _Result:
    """Returns ``compute()``, cached by ``tensor`` and ``key`` while a block's forward pass runs."""
    memo = None if torch.compiler.is_compiling() else _current.get()
    return compute() if memo is None else memo.get(tensor, key, compute)


def on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu else once(tensor, "on host", tensor.cpu)


def _call_with_memo(memo: TensorMemo | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = _current.set(memo)
    try:
        return function(*args, **kwargs)
    finally:
        _current.reset(token)


def for_each_forward(original: Function) -> Function:
    """Wraps a block's forward so that each call starts with an empty cache."""

    @wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return _call_with_memo(TensorMemo(), original, *args, **kwargs)

    return forward


def also_in_recompute(original: Function) -> Function:
    """Wraps a checkpoint function, so that backward reuses what the forward pass has read."""

    def with_memo(function: Function) -> Function:
        if torch.compiler.is_compiling() or (memo := _current.get()) is None:
            return function
        return lambda *args, **kwargs: _call_with_memo(memo, function, *args, **kwargs)

    return editing(original, function=with_memo, run_function=with_memo)


def with_lengths_on_host(original: Function) -> Function:
    """Wraps the rotary embedding of packed sequences, which uses ``cu_seqlens`` only as Python numbers."""
    return editing(original, cu_seqlens=on_host)
