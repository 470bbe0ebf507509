"""Decides which tokens each place of a ring holds, and which tiles of the scores it computes at each step.

It is arithmetic on positions, so every rank comes to the same plan without communicating.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from autopatch.parallel import spans
from autopatch.parallel.spans import Spans
from autopatch.parallel.split import even_ranges

_WORTH_MOVING = 1.03  # tokens stay with their ranks unless the busiest place would have this much more work


class Segment(NamedTuple):
    """Some queries and the keys that they may see: a sequence, a packed one, or one without its padding keys."""

    batch: range  # the rows of the batch
    queries: range
    keys: range


class Visibility(NamedTuple):
    """Says which keys each query sees, apart from a mask."""

    segments: tuple[Segment, ...]
    left: int  # as in ``AttentionOptions``, with the length of the sequence for no bound
    right: int

    def parts(self, queries: Spans, keys: Spans) -> Iterator[Segment]:
        """Yields rectangles that cover the visible scores of these queries and keys, with no empty row or column."""
        for segment in self.segments:
            for some_queries in spans.clipped(queries, segment.queries):
                for some_keys in spans.clipped(keys, segment.keys):
                    start = max(some_queries.start, some_keys.start - self.right)
                    stop = min(some_queries.stop, some_keys.stop + self.left)
                    if start < stop:
                        yield from self._no_taller_than_wide(segment.batch, range(start, stop), some_keys)

    def _no_taller_than_wide(self, batch: range, queries: range, keys: range) -> Iterator[Segment]:
        """Cuts a rectangle where the window's edges leave it. An NPU takes no window with more queries than keys."""
        cuts = (keys.start + self.left + 1, keys.stop - self.right) if len(queries) > len(keys) else ()
        for start, stop in pairwise(sorted({queries.start, queries.stop, *(cut for cut in cuts if cut in queries)})):
            seen = range(max(keys.start, start - self.left), min(keys.stop, stop + self.right))
            yield Segment(batch, range(start, stop), seen)

    def work(self, queries: Spans) -> int:
        """Returns the number of scores that these queries see."""
        scores = 0
        for batch, bounds, keys in self.segments:
            for span in spans.clipped(queries, bounds):
                stops, starts = (_sum_clamped(span, shift, keys) for shift in (self.right + 1, -self.left))
                scores += len(batch) * (stops - starts)
        return scores


def _sum_clamped(span: range, shift: int, bounds: range) -> int:
    """Returns the sum of ``position + shift`` over the span, with each term clamped to the bounds' start and stop."""
    start, stop = span.start + shift, span.stop + shift
    low, high = (min(max(edge, start), stop) for edge in (bounds.start, bounds.stop))
    return (low - start) * bounds.start + (low + high - 1) * (high - low) // 2 + (stop - high) * bounds.stop


@lru_cache(maxsize=16)
def places(held: tuple[Spans, ...], size: int, visibility: Visibility) -> tuple[Spans, ...]:
    """Returns the ascending positions for each of the ring's ``size`` places, given those that each rank holds."""
    width, total = len(held) // size, sum(map(spans.count, held))
    staying = tuple(
        spans.union(span for own in held[place * width : (place + 1) * width] for span in own) for place in range(size)
    )
    # One zigzag over a packed batch balances only short sequences, so each long one may get its own.
    long = [segment.queries for segment in visibility.segments if len(segment.queries) * 4 * size >= total]
    edges = sorted({0, total, *(edge for span in long for edge in (span.start, span.stop))})
    candidates = staying, _zigzag([0, total], size), _zigzag(edges, size)
    busiest = [max(map(visibility.work, candidate)) for candidate in candidates]
    return next(found for found, work in zip(candidates, busiest, strict=True) if work <= _WORTH_MOVING * min(busiest))


def _zigzag(edges: Sequence[int], size: int) -> tuple[Spans, ...]:
    """Cuts each stretch between edges into ``2 * size`` chunks, and gives each place an early and a late one."""
    chunks: list[list[range]] = [[] for _ in range(size)]
    for start, stop in pairwise(edges):
        # From the end, so that where there are too few tokens, the places with one have the costliest.
        for index, back in enumerate(even_ranges(stop - start, 2 * size)):
            chunks[min(index, 2 * size - 1 - index)].append(range(stop - back.stop, stop - back.start))
    return tuple(map(spans.union, chunks))


class Tile(NamedTuple):
    """One call of the kernel."""

    batch: slice
    rows: slice  # the positions of its queries
    columns: slice  # and of its keys
    queries: slice  # the indices of its queries among this place's tokens
    keys: slice  # the indices of its keys in the step's block


class Step(NamedTuple):
    """At step s, a place gets a block of keys from s places before it, and sends one to s places after it."""

    tiles: list[Tile]
    received: int  # how many tokens the block has: those that a tile reads
    sent: Spans  # the indices of the tokens that the other place reads


@lru_cache(maxsize=16)
def steps(tokens: tuple[Spans, ...], place: int, visibility: Visibility) -> list[Step]:
    """Returns the steps of one place, given the tokens of each. The block of step 0 is the place's own keys."""
    own = tokens[place]
    # Its own tiles are to overlap both the first and the last message, so there must be two or more.
    middle = len(own[0]) // 2 if len(own) == 1 else 0
    chunks = (own[0][:middle], own[0][middle:]) if middle else own
    result = [Step(_tiles(list(visibility.parts(chunks, chunks)), own, own), 0, ())]
    for step in range(1, len(tokens)):
        parts = list(visibility.parts(own, tokens[place - step]))
        block = spans.union(part.keys for part in parts)
        wanted = spans.union(part.keys for part in visibility.parts(tokens[(place + step) % len(tokens)], own))
        result.append(Step(_tiles(parts, own, block), spans.count(block), spans.joined(spans.located(wanted, own))))
    return result


def _tiles(parts: list[Segment], own: Spans, block: Spans) -> list[Tile]:
    queries = spans.located((part.queries for part in parts), own)
    keys = spans.located((part.keys for part in parts), block)
    return [Tile(*map(spans.as_slice, (*part, *indices))) for part, *indices in zip(parts, queries, keys, strict=True)]
