"""What transformers records from inside layers for a model's output, such as the logits of routers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from autopatch.patches.transformers.context_parallel.tokens import mapped
from autopatch.patches.transformers.versions import recorders


@contextmanager
def passed_through(layer: nn.Module, function: Callable[[Tensor], Tensor]) -> Iterator[None]:
    records = recorders.records(layer)
    lengths = [
        {name: len(items) for name, items in record.items() if isinstance(items, list | tuple)} for record in records
    ]
    yield
    for record, known in zip(records, lengths, strict=True):
        for name, items in record.items():
            start = known.get(name, 0)
            if isinstance(items, list):
                items[start:] = mapped(function, items[start:])
            elif isinstance(items, tuple):
                record[name] = items[:start] + mapped(function, items[start:])
