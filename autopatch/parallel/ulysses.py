"""Ulysses attention: an all-to-all gives each rank the whole sequence for some heads, and a second one reverses it.

Neither the sequence length nor the head counts need be divisible by the size of the group. Around a ring, the same
all-to-all gives each rank only the tokens of its place in the ring.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial, reduce
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from autopatch.kernels.memory import graph
from autopatch.parallel import resending, spans
from autopatch.parallel.spans import Spans
from autopatch.parallel.split import Collective, Split, all_to_all, even_ranges


class Heads(NamedTuple):
    """Says which attention heads one rank computes."""

    queries: range  # its query heads
    keys: range  # the key/value heads that those read, each once
    kv_index: list[int] | None  # each query head's index in ``keys``; None if they form equal GQA groups
    kept: range  # the heads whose output is used: ``queries``, or none on a rank beyond the number of heads

    @classmethod
    def of_each_rank(cls, num_heads: int, num_kv_heads: int, ranks: int) -> list[Heads]:
        """Divides the heads among ``ranks`` ranks, and returns the share of each."""
        if num_heads % num_kv_heads:
            raise ValueError(f"{num_heads} query heads do not divide among {num_kv_heads} key heads")
        shares = []
        for kept in even_ranges(num_heads, ranks):
            # A rank without heads repeats the last: kernels need one, and backward must be the same on all ranks.
            queries = kept or range(num_heads - 1, num_heads)
            read = [head // (num_heads // num_kv_heads) for head in queries]
            keys = range(read[0], read[-1] + 1)
            is_regular = len({read.count(key) for key in keys}) == 1
            shares.append(cls(queries, keys, None if is_regular else [key - keys.start for key in read], kept))
        return shares

    def of_queries(self, tensor: Tensor, dim: int) -> Tensor:
        """Slices a tensor with an entry for each query head, such as sinks or a bias, to this rank's heads."""
        return tensor.narrow(dim, self.queries.start, len(self.queries))

    def of_keys(self, keys: Tensor, dim: int) -> Tensor:
        """Slices keys or values with all key/value heads to those that this rank's query heads read."""
        return self.grouped(keys.narrow(dim, self.keys.start, len(self.keys)), dim)

    def grouped(self, keys: Tensor, dim: int) -> Tensor:
        """Returns this rank's keys or values, with one head for each query head if the GQA groups are unequal."""
        if self.kv_index is None:
            return keys
        each = keys.split(1, dim)  # an index tensor would be copied from the host, which is a host sync
        return torch.cat([each[key] for key in self.kv_index], dim)

    def runs(self) -> list[tuple[slice, slice]]:
        """Returns slices of this rank's query heads and key heads, such that each pair forms equal GQA groups."""
        if self.kv_index is None:
            return [(slice(0, len(self.queries)), slice(0, len(self.keys)))]
        runs, query, key = [], 0, 0
        for readers, same in groupby(map(self.kv_index.count, range(len(self.keys)))):
            keys = len(list(same))
            runs.append((slice(query, query + readers * keys), slice(key, key + keys)))
            query, key = query + readers * keys, key + keys
        return runs


class _Part(NamedTuple):
    """Describes one of the tensors that are packed into an all-to-all."""

    num_heads: int
    head_dim: int
    heads_by_rank: Sequence[range]  # the heads that each rank gets

    def columns(self, rank: int) -> int:
        return len(self.heads_by_rank[rank]) * self.head_dim


class _Routes(NamedTuple):
    """Says which tokens one rank sends and receives. A message has its tokens in the order that the sender has."""

    sent: list[Spans]  # for each rank, the indices of its tokens among those that we hold
    received: list[int]  # how many tokens each rank sends us
    to_ascending: Spans  # the indices that sort all the received tokens by position
    to_arrival: Spans  # and those that undo that


@lru_cache(maxsize=16)
def _routes(held: tuple[Spans, ...], wanted: tuple[Spans, ...], rank: int) -> _Routes:
    def message(source: int, place: int) -> list[range]:
        return [part for span in held[source] for part in spans.clipped(wanted[place], span)]

    width = len(held) // len(wanted)
    to_places = [spans.joined(spans.located(message(rank, place), held[rank])) for place in range(len(wanted))]
    messages = [message(source, rank // width) for source in range(len(held))]
    arrival = [span for pieces in messages for span in pieces]
    return _Routes(
        [to_places[other // width] for other in range(len(held))],
        [spans.count(pieces) for pieces in messages],
        spans.joined(spans.located(sorted(arrival, key=lambda span: span.start), arrival)),
        spans.joined(spans.located(arrival, wanted[rank // width])),
    )


def consecutive(split: Split) -> tuple[Spans, ...]:
    """Returns the positions that each rank holds under ``split``."""
    return tuple((range(start, stop),) for start, stop in pairwise(accumulate(split.sizes, initial=0)))


def new_like(tensor: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Returns an empty [seq, batch, heads, head_dim] tensor, with the batch first in memory if ``tensor`` has that."""
    return _new(tensor, _is_batch_first(tensor), shape, dtype)


def _is_batch_first(tensor: Tensor) -> bool:
    return tensor.size(1) > 1 and tensor.stride(1) > tensor.stride(0)


def _new(like: Tensor, is_batch_first: bool, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    if not is_batch_first:
        return like.new_empty(shape, dtype=dtype)
    # Detached, since autograd forbids writing to a view that a Function returns.
    return like.new_empty(shape[1], shape[0], *shape[2:], dtype=dtype).transpose(0, 1).detach()


class Exchange:
    """Runs the two all-to-alls around one attention call. Tensors are [seq, batch, heads, head_dim]."""

    def __init__(
        self,
        split: Split,
        num_heads: int,
        num_kv_heads: int,
        *,
        positions: Sequence[Sequence[range]] | None = None,
        places: tuple[Spans, ...] | None = None,
    ) -> None:
        """``positions`` has the positions that each rank holds, if the shards are not consecutive.

        ``places`` has the ascending positions for each place of a ring. The group is then cut into as many runs of
        consecutive ranks, and each run divides the heads of its place's tokens.
        """
        held = consecutive(split) if positions is None else tuple(map(spans.joined, positions))
        places = places or (spans.joined([range(split.total)]),)
        self._split, self._num_heads, self._routes = split, num_heads, _routes(held, places, split.rank)
        self._shares = Heads.of_each_rank(num_heads, num_kv_heads, len(held) // len(places)) * len(places)
        self._is_in_place = tuple(map(spans.joined, held)) == places
        self._is_batch_first, self._first_node = False, graph.position()
        self.heads = self._shares[split.rank]

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Runs one all-to-all from [local seq, batch, heads, head_dim] to [seq, batch, local heads, head_dim].

        The results are in the order of the sequence, and may be views of one buffer.
        """
        query, key, value = self.spread(query, key, value)
        return query, self.heads.grouped(key, 2), self.heads.grouped(value, 2)

    def queries_to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Does ``to_heads`` when every rank has the whole keys and values, so only the queries are sent."""
        return self.spread(query)[0], self.heads.of_keys(key, 2), self.heads.of_keys(value, 2)

    def spread(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Does ``to_heads`` for tensors that have either the query heads or the key heads, and repeats no key head."""
        if self._is_in_place:
            return tensors
        self._is_batch_first = _is_batch_first(tensors[0])
        queries, keys = [share.queries for share in self._shares], [share.keys for share in self._shares]
        parts = [_Part(x.size(2), x.size(3), queries if x.size(2) == self._num_heads else keys) for x in tensors]
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
        spread, collect = partial(self._spread, parts), partial(self._collect, parts)
        received = Collective.apply(spread, collect, *(tensor.to(dtype) for tensor in tensors))
        return [piece.to(tensor.dtype) for piece, tensor in zip(received, tensors, strict=True)]

    def to_tokens(self, output: Tensor, *, is_saved: bool = False) -> Tensor:
        """Runs the all-to-all back, from [seq, batch, local heads, head_dim] to [local seq, batch, heads, head_dim].

        The result is contiguous, or its transpose is if the query had the batch first in memory. ``is_saved`` says
        that attention is of a kind that saves ``output`` for backward, and must be the same on all ranks. Only the
        result is then kept, and backward sends it back.
        """
        if self._is_in_place:
            return output
        parts = [_Part(self._num_heads, output.size(3), [share.kept for share in self._shares])]
        collect, spread = partial(self._collect, parts), partial(self._spread, parts)
        kept = output if self.heads.kept else output[:, :, :0]
        if is_saved and all(share.kept for share in self._shares) and resending.is_worthwhile(output):
            return resending.transfer(collect, spread, kept, self._first_node)
        return Collective.apply(collect, spread, kept)[0]

    def _spread(self, parts: list[_Part], *tensors: Tensor) -> tuple[Tensor, ...]:
        """Sends each rank its heads of its tokens, and returns ours."""
        batch, columns = tensors[0].size(1), [part.columns(self._split.rank) for part in parts]
        to_each, from_each = self._message_sizes(parts, batch)
        buffer = tensors[0].new_empty(sum(to_each))
        for index, slot, tokens, heads in self._slots(buffer, parts, batch):
            slot.copy_(tensors[index][tokens, :, heads])
        buffer = all_to_all(buffer, to_each, from_each, self._split.group)
        buffer = spans.selected(buffer.view(sum(self._routes.received), batch, sum(columns)), self._routes.to_ascending)
        if self._is_batch_first:  # a kernel lays its output out like the query, and would save it beside a copy
            buffer = buffer.transpose(0, 1).contiguous().transpose(0, 1)
        return tuple(
            piece.unflatten(2, (len(part.heads_by_rank[self._split.rank]), part.head_dim)).detach()
            for piece, part in zip(buffer.split(columns, 2), parts, strict=True)
        )

    def _collect(self, parts: list[_Part], *tensors: Tensor) -> tuple[Tensor, ...]:
        """Runs the adjoint of ``_spread``. Where several ranks had a head, it sums what they send."""
        batch = tensors[0].size(1)
        from_each, to_each = self._message_sizes(parts, batch)
        buffer = spans.selected(self._side_by_side(tensors), self._routes.to_arrival)
        buffer = all_to_all(buffer.reshape(-1), to_each, from_each, self._split.group)
        results, is_summed = [], []
        for part in parts:
            shape = (len(self._split.own), batch, part.num_heads, part.head_dim)
            results.append(_new(buffer, self._is_batch_first, shape))
            is_summed.append(self._is_repeated(part))
            if is_summed[-1]:
                results[-1].zero_()
        for index, slot, tokens, heads in self._slots(buffer, parts, batch):
            (Tensor.add_ if is_summed[index] else Tensor.copy_)(results[index][tokens, :, heads], slot)
        return tuple(results)

    @staticmethod
    def _side_by_side(tensors: Sequence[Tensor]) -> Tensor:
        """Returns [seq, batch, columns]. ``torch.cat`` would need each tensor's heads flattened, which may copy it."""
        if len(tensors) == 1:
            return tensors[0]
        columns = [tensor.size(2) * tensor.size(3) for tensor in tensors]
        buffer = tensors[0].new_empty(*tensors[0].shape[:2], sum(columns))
        for piece, tensor in zip(buffer.split(columns, 2), tensors, strict=True):
            piece.unflatten(2, tensor.shape[2:]).copy_(tensor)
        return buffer

    def _is_repeated(self, part: _Part) -> bool:
        """Says whether any head of a token goes to more than one rank."""
        pairs = zip(self._routes.sent, part.heads_by_rank, strict=True)
        return sum(spans.count(tokens) * len(heads) for tokens, heads in pairs) > len(self._split.own) * part.num_heads

    def _message_sizes(self, parts: list[_Part], batch: int) -> tuple[list[int], list[int]]:
        """Returns two element counts for each rank: its heads of our tokens, and our heads of its tokens."""
        columns = [sum(part.columns(rank) for part in parts) for rank in range(len(self._shares))]
        ours = [spans.count(tokens) * batch * count for tokens, count in zip(self._routes.sent, columns, strict=True)]
        return ours, [tokens * batch * columns[self._split.rank] for tokens in self._routes.received]

    def _slots(self, buffer: Tensor, parts: list[_Part], batch: int) -> Iterator[tuple[int, Tensor, slice, slice]]:
        """Yields views into the flat ``buffer`` of local tokens, each with its part's index, its tokens and heads."""
        for rank, flat in enumerate(buffer.split(self._message_sizes(parts, batch)[0])):
            columns, sent = [part.columns(rank) for part in parts], self._routes.sent[rank]
            if not flat.numel():
                continue
            for tokens, rows in zip(sent, flat.view(-1, batch, sum(columns)).split(list(map(len, sent))), strict=True):
                for index, (piece, part) in enumerate(zip(rows.split(columns, 2), parts, strict=True)):
                    heads = part.heads_by_rank[rank]
                    slot = piece.unflatten(2, (len(heads), part.head_dim))
                    yield index, slot, spans.as_slice(tokens), spans.as_slice(heads)
