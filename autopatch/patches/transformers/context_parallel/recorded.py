"""What transformers records from inside layers for a model's output, such as the logits of routers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from autopatch.patches.transformers.context_parallel.tokens import mapped


def _collector() -> Any:
    from transformers.utils.output_capturing import _active_collector

    return _active_collector


@contextmanager
def paused() -> Iterator[None]:
    token = _collector().set(None)
    try:
        yield
    finally:
        _collector().reset(token)


@contextmanager
def passed_through(function: Callable[[Tensor], Tensor]) -> Iterator[None]:
    lists = [(items, len(items)) for items in (_collector().get() or {}).values() if isinstance(items, list)]
    yield
    for items, known in lists:
        items[known:] = mapped(function, items[known:])
