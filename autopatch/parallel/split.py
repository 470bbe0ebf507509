"""Splits a sequence over a context-parallel group, and has the differentiable collectives between shards and the whole.

Every rank ends with the same loss and runs backward on it. The backward of ``gather`` sums over the N ranks, so a
shard's gradient is N times the true one. The backward of ``scatter`` divides by N again:

    shard = split.scatter(x, dim)        # gradient of x: the true one, on every rank
    y = split.gather(layer(shard), dim)  # gradients in layer: N times this rank's part

The weights of ``layer`` thus need the mean of their gradients over the group, which ``gradients.Region`` takes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

Transfer = Callable[..., tuple[Tensor, ...]]


def even_ranges(count: int, parts: int) -> list[range]:
    """Splits ``range(count)`` into ``parts`` consecutive ranges. The first ones take the remainder, one each."""
    edges = accumulate((count // parts + (part < count % parts) for part in range(parts)), initial=0)
    return [range(start, stop) for start, stop in pairwise(edges)]


def all_to_all(sent: Tensor, sent_sizes: list[int], received_sizes: list[int], group: dist.ProcessGroup) -> Tensor:
    """Runs an all-to-all along dimension 0, outside autograd. The sizes are those to and from each rank."""
    received = sent.new_empty(sum(received_sizes), *sent.shape[1:])
    dist.all_to_all_single(received, sent.contiguous(), received_sizes, sent_sizes, group=group)
    return received


class Collective(torch.autograd.Function):
    """Applies the linear map ``transfer``, with ``adjoint`` as its backward.

    It saves no tensor, and supports higher derivatives.
    """

    if TYPE_CHECKING:

        @classmethod
        def apply(cls, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]: ...

    @staticmethod
    def forward(ctx: Any, transfer: Transfer, adjoint: Transfer, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.reverse = adjoint, transfer
        return transfer(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *Collective.apply(*ctx.reverse, *gradients)


def summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Returns the sum over the group on every rank: a differentiable all-reduce."""

    def total(part: Tensor) -> tuple[Tensor]:
        result = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, group=group)
        return (result,)

    return Collective.apply(total, total, tensor)[0]


@dataclass(frozen=True)
class Split:
    """Says how many tokens each rank holds. Shards are consecutive: rank 0 has the first ``sizes[0]`` tokens."""

    group: dist.ProcessGroup
    sizes: tuple[int, ...]

    @classmethod
    def even(cls, group: dist.ProcessGroup, tokens: int) -> Split:
        return cls(group, tuple(map(len, even_ranges(tokens, group.size()))))

    @property
    def rank(self) -> int:
        return int(self.group.rank())

    @property
    def total(self) -> int:
        return sum(self.sizes)

    @property
    def own(self) -> range:
        """The positions of this rank's tokens in the whole sequence."""
        start = sum(self.sizes[: self.rank])
        return range(start, start + self.sizes[self.rank])

    def gather(self, shard: Tensor, dim: int) -> Tensor:
        """All-gathers the shards along ``dim``. Backward is a reduce-scatter, which sums over the ranks."""
        return Collective.apply(lambda x: (self.gathered(x, dim),), lambda x: (self.reduced(x, dim),), shard)[0]

    def scatter(self, whole: Tensor, dim: int) -> Tensor:
        """Returns a copy of this rank's shard along ``dim``. Backward all-gathers, and divides by the group's size."""

        def cut(tensor: Tensor) -> tuple[Tensor]:
            return (tensor.narrow(dim, self.own.start, len(self.own)).clone(memory_format=torch.contiguous_format),)

        return Collective.apply(cut, lambda x: (self.gathered(x, dim).div_(len(self.sizes)),), whole)[0]

    def gathered(self, shard: Tensor, dim: int) -> Tensor:
        """All-gathers the shards along ``dim``, outside autograd."""
        own = shard.movedim(dim, 0)
        whole = own.new_empty(self.total, *own.shape[1:])
        parts = whole.split(self.sizes)
        parts[self.rank].copy_(own)
        # Broadcasts work in place and for unequal sizes, which all_gather does not on every backend.
        sources = dist.get_process_group_ranks(self.group)
        for work in [dist.broadcast(x, source, self.group, True) for x, source in zip(parts, sources, strict=True)]:
            work.wait()
        return _tokens_back_to(whole, dim)

    def reduced(self, whole: Tensor, dim: int) -> Tensor:
        """Reduce-scatters along ``dim``, outside autograd: returns this rank's shard of the sum over the ranks."""
        ranks = len(self.sizes)
        parts = all_to_all(whole.movedim(dim, 0), list(self.sizes), [len(self.own)] * ranks, self.group)
        return _tokens_back_to(parts.unflatten(0, (ranks, len(self.own))).sum(0, dtype=whole.dtype), dim)


def _tokens_back_to(tokens_first: Tensor, dim: int) -> Tensor:
    # Detached, since autograd forbids writing to a view that a Function returns.
    return tokens_first.movedim(0, dim).contiguous().detach()
