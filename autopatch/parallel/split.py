"""How many of a sequence's tokens each rank holds, and the ways between a shard and the whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Transfer = Callable[..., tuple[Tensor, ...]]


def even_ranges(count: int, parts: int) -> list[range]:
    """The first ones are longer by one where ``parts`` does not divide ``count``."""
    edges = accumulate((count // parts + (part < count % parts) for part in range(parts)), initial=0)
    return [range(start, stop) for start, stop in pairwise(edges)]


def all_to_all(sent: Tensor, sent_sizes: list[int], received_sizes: list[int], group: Any) -> Tensor:
    """Along the first dimension."""
    received = sent.new_empty(sum(received_sizes), *sent.shape[1:])
    dist.all_to_all_single(received, sent.contiguous(), received_sizes, sent_sizes, group=group)
    return received


class Collective(torch.autograd.Function):  # type: ignore[misc]
    """A linear map of tensors, given with its adjoint. It saves nothing, and can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, transfer: Transfer, adjoint: Transfer, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.reverse = adjoint, transfer
        return transfer(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *Collective.apply(*ctx.reverse, *gradients)


def summed(tensor: Tensor, group: Any) -> Tensor:
    """The sum over the group, on every rank."""

    def total(part: Tensor) -> tuple[Tensor]:
        result = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, group=group)
        return (result,)

    return Collective.apply(total, total, tensor)[0]


@dataclass(frozen=True)
class Split:
    """Rank after rank: the first rank holds the first ``sizes[0]`` tokens."""

    group: Any
    sizes: tuple[int, ...]

    @classmethod
    def even(cls, group: Any, tokens: int) -> Split:
        return cls(group, tuple(map(len, even_ranges(tokens, group.size()))))

    @property
    def rank(self) -> int:
        return int(self.group.rank())

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def own(self) -> range:
        start = sum(self.sizes[: self.rank])
        return range(start, start + self.sizes[self.rank])

    def gather(self, shard: Tensor, dim: int) -> Tensor:
        """The whole, on every rank."""
        return Collective.apply(lambda x: (self.gathered(x, dim),), lambda x: (self.reduced(x, dim),), shard)[0]

    def scatter(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's shard, as a copy. Backward gives every rank the mean of the ranks' gradients, which is whole."""

        def cut(tensor: Tensor) -> tuple[Tensor]:
            return (tensor.narrow(dim, self.own.start, len(self.own)).clone(memory_format=torch.contiguous_format),)

        return Collective.apply(cut, lambda x: (self.gathered(x, dim).div_(len(self.sizes)),), whole)[0]

    def gathered(self, shard: Tensor, dim: int) -> Tensor:
        """``gather`` outside autograd."""
        own = shard.movedim(dim, 0)
        whole = own.new_empty(self.total, *own.shape[1:])
        parts = whole.split(self.sizes)
        parts[self.rank].copy_(own)
        # In place and for any sizes, which all_gather is not on every back end.
        sources = dist.get_process_group_ranks(self.group)
        for work in [dist.broadcast(x, source, self.group, True) for x, source in zip(parts, sources, strict=True)]:
            work.wait()
        return _restored(whole, dim)

    def reduced(self, whole: Tensor, dim: int) -> Tensor:
        """Its adjoint: this rank's shard of the sum of the ranks' tensors."""
        ranks = len(self.sizes)
        parts = all_to_all(whole.movedim(dim, 0), list(self.sizes), [len(self.own)] * ranks, self.group)
        return _restored(parts.unflatten(0, (ranks, len(self.own))).sum(0, dtype=whole.dtype), dim)


def _restored(tokens_first: Tensor, dim: int) -> Tensor:
    # Detached, since autograd forbids writing to a view that a Function returns.
    return tokens_first.movedim(0, dim).contiguous().detach()
