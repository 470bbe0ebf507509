"""Splits the functions that mix tokens in a hybrid model, in one of two ways.

A recurrence reads all earlier tokens, but each head apart from the others, so ``by_heads`` divides its heads as Ulysses
does. A short convolution reads only a few earlier tokens, which ``with_halo`` fetches from the ranks before this one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from autopatch.parallel.split import Collective, Split, all_to_all
from autopatch.parallel.ulysses import Exchange, Heads


class Layout(NamedTuple):
    """Says which dimensions of a tensor hold its tokens and its heads. The first of the others is the batch.

    Channels count as heads. A tensor with fewer heads than the result has one for each group of consecutive heads.
    """

    tokens: int | None  # None for a weight
    heads: int | None  # None if all heads read all of it

    def to_exchange(self, tensor: Tensor) -> Tensor:
        """Returns a view of shape [seq, batch, heads, ...]."""
        assert self.tokens is not None
        if self.heads is None:
            return tensor.movedim(self.tokens, 0).unsqueeze(2)
        return tensor.movedim((self.tokens, self.heads), (0, 2))

    def from_exchange(self, tensor: Tensor) -> Tensor:
        assert self.tokens is not None
        if self.heads is None:
            return tensor.squeeze(2).movedim(0, self.tokens)
        return tensor.movedim((0, 2), (self.tokens, self.heads))


def count_groups(num_heads: int, operands: Mapping[str, tuple[Tensor, Layout]]) -> int:
    """Returns the number of groups that the heads form. Raises ``ValueError`` if the operands disagree about it."""
    counts = {1 if at.heads is None else x.size(at.heads) for x, at in operands.values() if at != Layout(None, None)}
    if len(groups := counts - {num_heads}) > 1:
        raise ValueError(f"{num_heads} heads cannot form both {min(groups)} and {max(groups)} groups")
    return groups.pop() if groups else num_heads


def share_of(tensor: Tensor, layout: Layout, heads: Heads, num_heads: int) -> Tensor:
    """Cuts a tensor with all heads, or all groups, to what the rank that computes ``heads`` reads."""
    if layout.heads is None:
        return tensor
    cut = heads.of_queries if tensor.size(layout.heads) == num_heads else heads.of_keys
    return cut(tensor, layout.heads)


def by_heads(
    function: Callable[..., Tensor],
    split: Split,
    num_heads: int,
    operands: Mapping[str, tuple[Tensor, Layout]],
    result: Layout,
) -> Tensor:
    """Calls ``function(**operands)`` on all tokens of this rank's heads, and returns all heads of this rank's tokens.

    The tokens arrive in the order of the ranks. A weight's gradient is zero outside this rank's heads.
    """
    exchange = Exchange(split, num_heads, count_groups(num_heads, operands))
    shares = {
        name: share_of(x, at, exchange.heads, num_heads) for name, (x, at) in operands.items() if at.tokens is None
    }
    shards = {name: at.to_exchange(x) for name, (x, at) in operands.items() if at.tokens is not None}
    # One all-to-all for each dtype, or a float32 decay would widen the half-precision tensors beside it.
    for dtype in dict.fromkeys(shard.dtype for shard in shards.values()):
        sent = {name: shard for name, shard in shards.items() if shard.dtype == dtype}
        for (name, shard), whole in zip(
            sent.items(), exchange.spread(*map(_with_head_dim, sent.values())), strict=True
        ):
            read = whole if shard.size(2) == num_heads else exchange.heads.grouped(whole, 2)
            shares[name] = operands[name][1].from_exchange(_shaped_like(read, shard))
    output = result.to_exchange(function(**shares))
    return result.from_exchange(_shaped_like(exchange.to_tokens(_with_head_dim(output)), output)).contiguous()


def _with_head_dim(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(3) if tensor.dim() == 3 else tensor.flatten(3)


def _shaped_like(tensor: Tensor, other: Tensor) -> Tensor:
    """Undoes ``_with_head_dim(other)``, for a tensor with other tokens and heads."""
    return tensor.view(*tensor.shape[:3], *other.shape[3:])


def with_halo(split: Split, shard: Tensor, dim: int, width: int) -> Tensor:
    """Returns the shard with the ``width`` tokens before it in front, or with all of them if there are fewer.

    They come from several ranks where the shards are shorter than ``width``. Backward sends their gradients home.
    """
    if not width:
        return shard
    shards = [range(*edges) for edges in pairwise(accumulate(split.sizes, initial=0))]
    halos, own = [range(max(0, other.start - width), other.start) for other in shards], split.own
    lent = [_within(own, halo) for halo in halos]
    lent_sizes = [part.stop - part.start for part in lent]
    borrowed_sizes = [len(other[_within(other, halos[split.rank])]) for other in shards]
    count = sum(borrowed_sizes)

    def extend(tensor: Tensor) -> tuple[Tensor]:
        sent = torch.cat([tensor.movedim(dim, 0)[part] for part in lent])
        return (prepended(all_to_all(sent, lent_sizes, borrowed_sizes, split.group).movedim(0, dim), tensor, dim),)

    def fold(extended: Tensor) -> tuple[Tensor]:
        returned = all_to_all(extended.movedim(dim, 0)[:count], borrowed_sizes, lent_sizes, split.group)
        tensor = extended.narrow(dim, count, len(own)).clone()
        for part, gradient in zip(lent, returned.split(lent_sizes), strict=True):
            if len(gradient):
                tensor.movedim(dim, 0)[part].add_(gradient)
        return (tensor,)

    return Collective.apply(extend, fold, shard)[0]


def _within(shard: range, wanted: range) -> slice:
    """Returns the slice of a shard that has the ``wanted`` positions. It may be empty."""
    start, stop = (min(max(edge - shard.start, 0), len(shard)) for edge in (wanted.start, wanted.stop))
    return slice(start, stop)


def prepended(halo: Tensor, shard: Tensor, dim: int) -> Tensor:
    """Joins the two along ``dim``, in the shard's memory order, which kernels for packed sequences insist on."""
    order = sorted(range(shard.dim()), key=lambda axis: -shard.stride()[axis])
    joined = torch.cat([halo.permute(order), shard.permute(order)], order.index(dim))
    # Detached, since autograd forbids writing to a view that a Function returns.
    return joined.movedim(list(range(shard.dim())), order).detach()
