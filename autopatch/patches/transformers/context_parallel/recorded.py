"""Edits what transformers records from inside a layer for the model's output, such as router logits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from autopatch.patches.transformers.context_parallel.tokens import map_tensors
from autopatch.patches.transformers.versions import recorders


def names(layer: nn.Module) -> frozenset[str]:
    """Returns the names of the outputs that are being recorded."""
    return frozenset(name for record in recorders.records(layer) for name in record)


@contextmanager
def _edited(layer: nn.Module, edit: Callable[[Any], Any]) -> Iterator[None]:
    """After the block, replaces what it has recorded under each name, a list or a tuple, by ``edit`` of that."""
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
    """Applies ``function`` to each tensor that the block records, unless the block raises."""
    has_ended = False  # a checkpoint ends its recomputation by an exception
    with _edited(layer, lambda items: map_tensors(function, items) if has_ended else items):
        yield
        has_ended = True


@contextmanager
def taken_back(layer: nn.Module) -> Iterator[list[Any]]:
    """Removes what the block records. The list that this yields holds those items afterwards."""
    taken: list[Any] = []

    def take(items: Any) -> Any:
        taken.extend(items)
        return items[:0]

    with _edited(layer, take):
        yield taken
