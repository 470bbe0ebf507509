"""Ulysses attention: an all-to-all gives each rank the whole sequence for some heads, and a second one reverses it.

Neither the sequence length nor the head counts need be divisible by the size of the group.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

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


class _Part(NamedTuple):
    """Describes one of the tensors that are packed into an all-to-all."""

    num_heads: int
    head_dim: int
    heads_by_rank: Sequence[range]  # the heads that each rank gets

    def columns(self, rank: int) -> int:
        return len(self.heads_by_rank[rank]) * self.head_dim


class Exchange:
    """Runs the two all-to-alls around one attention call. Tensors are [seq, batch, heads, head_dim]."""

    def __init__(self, split: Split, num_heads: int, num_kv_heads: int) -> None:
        self._split, self._num_heads = split, num_heads
        self._shares = Heads.of_each_rank(num_heads, num_kv_heads, len(split.sizes))
        self.heads = self._shares[split.rank]

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Runs one all-to-all from [local seq, batch, heads, head_dim] to [seq, batch, local heads, head_dim].

        The results may be views of one buffer.
        """
        query, key, value = self._all_to_all(query, key, value)
        return query, self.heads.grouped(key, 2), self.heads.grouped(value, 2)

    def queries_to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Does ``to_heads`` when every rank has the whole keys and values, so only the queries are sent."""
        return self._all_to_all(query)[0], self.heads.of_keys(key, 2), self.heads.of_keys(value, 2)

    def _all_to_all(self, *tensors: Tensor) -> list[Tensor]:
        queries, keys = [share.queries for share in self._shares], [share.keys for share in self._shares]
        parts = [_Part(x.size(2), x.size(3), heads) for x, heads in zip(tensors, (queries, keys, keys), strict=False)]
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
        spread, collect = partial(self._spread, parts), partial(self._collect, parts)
        received = Collective.apply(spread, collect, *(tensor.to(dtype) for tensor in tensors))[0]
        pieces = received.split([part.columns(self._split.rank) for part in parts], 2)
        return [piece.unflatten(2, (-1, x.size(3))).to(x.dtype) for piece, x in zip(pieces, tensors, strict=True)]

    def to_tokens(self, output: Tensor) -> Tensor:
        """Runs the all-to-all back, from [seq, batch, local heads, head_dim] to [local seq, batch, heads, head_dim].

        The result is contiguous.
        """
        parts = [_Part(self._num_heads, output.size(3), [share.kept for share in self._shares])]
        kept = output if self.heads.kept else output[:, :, :0]
        return Collective.apply(partial(self._collect, parts), partial(self._spread, parts), kept.flatten(2))[0]

    def _spread(self, parts: list[_Part], *tensors: Tensor) -> tuple[Tensor]:
        """Sends each rank its heads of the local tokens. Returns [seq, batch, columns], with the parts side by side."""
        batch, columns = tensors[0].size(1), sum(part.columns(self._split.rank) for part in parts)
        by_heads, by_tokens = self._message_sizes(parts, batch)
        sent = tensors[0].new_empty(sum(by_heads))
        for slots in self._slots(sent, parts, batch):
            for tensor, (slot, heads) in zip(tensors, slots, strict=True):
                slot.copy_(tensor[:, :, heads.start : heads.stop])
        received = all_to_all(sent, by_heads, by_tokens, self._split.group)
        return (received.view(self._split.total, batch, columns).detach(),)

    def _collect(self, parts: list[_Part], whole: Tensor) -> tuple[Tensor, ...]:
        """Runs the adjoint of ``_spread``. Where several ranks had a head, it sums what they send."""
        batch = whole.size(1)
        by_heads, by_tokens = self._message_sizes(parts, batch)
        received = all_to_all(whole.reshape(-1), by_tokens, by_heads, self._split.group)
        tensors = [whole.new_zeros(len(self._split.own), batch, part.num_heads, part.head_dim) for part in parts]
        for slots in self._slots(received, parts, batch):
            for tensor, (slot, heads) in zip(tensors, slots, strict=True):
                tensor[:, :, heads.start : heads.stop].add_(slot)
        return tuple(tensors)

    def _message_sizes(self, parts: list[_Part], batch: int) -> tuple[list[int], list[int]]:
        """Returns two element counts for each rank: its heads of our tokens, and our heads of its tokens."""
        columns = [sum(part.columns(rank) for part in parts) for rank in range(len(self._shares))]
        by_heads = [len(self._split.own) * batch * count for count in columns]
        return by_heads, [tokens * batch * columns[self._split.rank] for tokens in self._split.sizes]

    def _slots(self, buffer: Tensor, parts: list[_Part], batch: int) -> list[list[tuple[Tensor, range]]]:
        """Returns, for each rank and part, a view into the flat ``buffer`` of local tokens and the heads it holds."""
        slots = []
        for rank, message in enumerate(buffer.split(self._message_sizes(parts, batch)[0])):
            columns = [part.columns(rank) for part in parts]
            pieces = message.view(len(self._split.own), batch, sum(columns)).split(columns, 2)
            slots.append(
                [
                    (piece.unflatten(2, (len(part.heads_by_rank[rank]), part.head_dim)), part.heads_by_rank[rank])
                    for piece, part in zip(pieces, parts, strict=True)
                ]
            )
        return slots
