"""Arithmetic on the positions that a rank holds, which are given as ranges in the order that its tensors have them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor

Spans = tuple[range, ...]


def count(spans: Iterable[range]) -> int:
    return sum(map(len, spans))


def joined(spans: Iterable[range]) -> Spans:
    """Keeps the order, drops empty ranges, and makes one range of those that follow on each other."""
    result: list[range] = []
    for span in filter(None, spans):
        if result and result[-1].stop == span.start:
            span = range(result.pop().start, span.stop)
        result.append(span)
    return tuple(result)


def union(spans: Iterable[range]) -> Spans:
    """Returns the positions that lie in any of the ranges, in ascending order."""
    result: list[range] = []
    for span in sorted(filter(None, spans), key=attrgetter("start")):
        if result and result[-1].stop >= span.start:
            last = result.pop()
            span = range(last.start, max(last.stop, span.stop))
        result.append(span)
    return tuple(result)


def clipped(ascending: Sequence[range], bounds: range) -> Iterator[range]:
    """Yields the parts of ascending ranges that lie within ``bounds``."""
    for index in range(bisect_right(ascending, bounds.start, key=attrgetter("stop")), len(ascending)):
        if not (part := range(max(ascending[index].start, bounds.start), min(ascending[index].stop, bounds.stop))):
            return
        yield part


def located(spans: Iterable[range], held: Iterable[range]) -> Iterator[range]:
    """Yields the indices of each range in a tensor that has the positions ``held``. Each must lie in one of those."""
    offsets, index = {}, 0
    for span in joined(held):
        offsets[span.start], index = index - span.start, index + len(span)
    starts = sorted(offsets)
    for span in spans:
        offset = offsets[starts[bisect_right(starts, span.start) - 1]]
        yield range(span.start + offset, span.stop + offset)


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


def selected(tensor: Tensor, indices: Sequence[range]) -> Tensor:
    """Returns these ranges of the first dimension, one after another. A single range gives a view."""
    pieces = [tensor[as_slice(span)] for span in indices] or [tensor[:0]]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
