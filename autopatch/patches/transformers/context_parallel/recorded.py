"""What transformers records from inside layers for a model's output, such as the logits of routers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from autopatch.patches.transformers.context_parallel.tokens import mapped
from autopatch.patches.transformers.versions import recorders


def names(layer: nn.Module) -> frozenset[str]:
    return frozenset(name for record in recorders.records(layer) for name in record)


@contextmanager
def _edited(layer: nn.Module, edit: Callable[[Any], Any]) -> Iterator[None]:
    """``edit`` gets the list or the tuple of what the block has added under each name."""
    records = recorders.records(layer)
    lengths = [
        {name: len(items) for name, items in record.items() if isinstance(items, list | tuple)} for record in records
    ]
    try:
        yield
    finally:
        for record, known in zip(records, lengths, strict=True):
            for name, items in record.items():
                start = known.get(name, 0)
                if isinstance(items, list):
                    items[start:] = edit(items[start:])
                elif isinstance(items, tuple):
                    record[name] = items[:start] + edit(items[start:])


@contextmanager
def passed_through(layer: nn.Module, function: Callable[[Tensor], Tensor]) -> Iterator[None]:
    has_ended = False  # a checkpoint ends its recomputation by an exception
    with _edited(layer, lambda items: mapped(function, items) if has_ended else items):
        yield
        has_ended = True


@contextmanager
def taken_back(layer: nn.Module) -> Iterator[list[Any]]:
    """The block leaves no record. What it has recorded is in the list afterwards."""
    taken: list[Any] = []

    def take(items: Any) -> Any:
        taken.extend(items)
        return items[:0]

    with _edited(layer, take):
        yield taken
