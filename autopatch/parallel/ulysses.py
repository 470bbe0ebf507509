"""Trades tokens for heads: each rank gets the whole sequence for some heads, attends, and trades back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from autopatch.parallel.split import Collective, Split, all_to_all, even_ranges


class Heads(NamedTuple):
    """One rank's share of an attention layer."""

    queries: range
    keys: range  # each once, however many of the queries read it
    key_of_each: list[int] | None  # among ``keys``; None if equal groups of queries read them in turn
    kept: range  # ``queries``, or none of them on a rank that only repeats another's work

    @classmethod
    def of_each_rank(cls, heads: int, key_heads: int, ranks: int) -> list[Heads]:
        if heads % key_heads:
            raise ValueError(f"{heads} query heads do not divide among {key_heads} key heads")
        shares = []
        for kept in even_ranges(heads, ranks):
            queries = kept or range(heads - 1, heads)  # a kernel needs a head, and backward the same steps everywhere
            read = [head // (heads // key_heads) for head in queries]
            keys = range(read[0], read[-1] + 1)
            is_regular = len({read.count(key) for key in keys}) == 1
            shares.append(cls(queries, keys, None if is_regular else [key - keys.start for key in read], kept))
        return shares

    def of_queries(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's part of something with an entry for each head, such as sinks or a bias."""
        return tensor.narrow(dim, self.queries.start, len(self.queries))

    def of_keys(self, keys: Tensor, dim: int) -> Tensor:
        return self.grouped(keys.narrow(dim, self.keys.start, len(self.keys)), dim)

    def grouped(self, keys: Tensor, dim: int) -> Tensor:
        """This rank's keys or values, repeated if its queries do not read them in equal groups."""
        if self.key_of_each is None:
            return keys
        each = keys.split(1, dim)  # an index tensor would have to be copied from the host, which is a sync
        return torch.cat([each[key] for key in self.key_of_each], dim)


class _Part(NamedTuple):
    """One of the tensors that travel together."""

    heads: int
    width: int
    of_rank: Sequence[range]

    def columns(self, rank: int) -> int:
        return len(self.of_rank[rank]) * self.width


class Exchange:
    """For one call of attention: one collective there, and one back. Tensors are [tokens, batch, heads, width]."""

    def __init__(self, split: Split, heads: int, key_heads: int) -> None:
        self._split, self._count = split, heads
        self._shares = Heads.of_each_rank(heads, key_heads, len(split.sizes))
        self.heads = self._shares[split.rank]

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From this rank's tokens to every rank's, rank after rank. The results are views of one buffer."""
        query, key, value = self._traded(query, key, value)
        return query, self.heads.grouped(key, 2), self.heads.grouped(value, 2)

    def queries_to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same where every rank has all keys and values already."""
        return self._traded(query)[0], self.heads.of_keys(key, 2), self.heads.of_keys(value, 2)

    def _traded(self, *tensors: Tensor) -> list[Tensor]:
        queries, keys = [share.queries for share in self._shares], [share.keys for share in self._shares]
        parts = [_Part(x.size(2), x.size(3), heads) for x, heads in zip(tensors, (queries, keys, keys), strict=False)]
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
        spread, collect = partial(self._spread, parts), partial(self._collect, parts)
        received = Collective.apply(spread, collect, *(tensor.to(dtype) for tensor in tensors))[0]
        pieces = received.split([part.columns(self._split.rank) for part in parts], 2)
        return [piece.unflatten(2, (-1, x.size(3))).to(x.dtype) for piece, x in zip(pieces, tensors, strict=True)]

    def to_tokens(self, output: Tensor) -> Tensor:
        """From this rank's heads to all of them. The result is contiguous."""
        parts = [_Part(self._count, output.size(3), [share.kept for share in self._shares])]
        kept = output if self.heads.kept else output[:, :, :0]
        return Collective.apply(partial(self._collect, parts), partial(self._spread, parts), kept.flatten(2))[0]

    def _spread(self, parts: list[_Part], *tensors: Tensor) -> tuple[Tensor]:
        batch, columns = tensors[0].size(1), sum(part.columns(self._split.rank) for part in parts)
        by_heads, by_tokens = self._message_sizes(parts, batch)
        sent = tensors[0].new_empty(sum(by_heads))
        for slots in self._slots(sent, parts, batch):
            for tensor, (slot, heads) in zip(tensors, slots, strict=True):
                slot.copy_(tensor[:, :, heads.start : heads.stop])
        received = all_to_all(sent, by_heads, by_tokens, self._split.group)
        return (received.view(self._split.total, batch, columns).detach(),)

    def _collect(self, parts: list[_Part], whole: Tensor) -> tuple[Tensor, ...]:
        """The adjoint of ``_spread``: where several ranks had a head, it adds what they send."""
        batch = whole.size(1)
        by_heads, by_tokens = self._message_sizes(parts, batch)
        received = all_to_all(whole.reshape(-1), by_tokens, by_heads, self._split.group)
        tensors = [whole.new_zeros(len(self._split.own), batch, part.heads, part.width) for part in parts]
        for slots in self._slots(received, parts, batch):
            for tensor, (slot, heads) in zip(tensors, slots, strict=True):
                tensor[:, :, heads.start : heads.stop].add_(slot)
        return tuple(tensors)

    def _message_sizes(self, parts: list[_Part], batch: int) -> tuple[list[int], list[int]]:
        """For each rank: its heads of our tokens, and our heads of its tokens."""
        columns = [sum(part.columns(rank) for part in parts) for rank in range(len(self._shares))]
        by_heads = [len(self._split.own) * batch * count for count in columns]
        return by_heads, [tokens * batch * columns[self._split.rank] for tokens in self._split.sizes]

    def _slots(self, buffer: Tensor, parts: list[_Part], batch: int) -> list[list[tuple[Tensor, range]]]:
        """For each rank and each part: its place in a buffer of our tokens, and the heads that belong there."""
        slots = []
        for rank, message in enumerate(buffer.split(self._message_sizes(parts, batch)[0])):
            columns = [part.columns(rank) for part in parts]
            pieces = message.view(len(self._split.own), batch, sum(columns)).split(columns, 2)
            slots.append(
                [
                    (piece.unflatten(2, (len(part.of_rank[rank]), part.width)), part.of_rank[rank])
                    for piece, part in zip(pieces, parts, strict=True)
                ]
            )
        return slots
