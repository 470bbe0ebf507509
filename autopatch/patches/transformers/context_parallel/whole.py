"""Gives a layer's sharded output the look of a whole tensor, which is all-gathered only if code reads its values.

The next layer takes the shard out again, so nothing is sent between one layer and the next.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from autopatch.kernels.deferred import Deferred, aten, shaped
from autopatch.parallel.split import Split


class _ShardBacked(Deferred):
    """A deferred tensor with the shape of the whole sequence, which holds only this rank's shard."""

    shard: Tensor
    sharding: tuple[Split, int] | None  # the split and the sequence dimension; None after a reshape

    @classmethod
    def of(cls, shard: Tensor, split: Split, dim: int) -> _ShardBacked:
        shard = shard.detach()
        form = shaped(*shard.shape[:dim], split.total, *shard.shape[dim + 1 :], dtype=shard.dtype)
        tensor = cls(form, shard.device, partial(cls.built, shard, split, dim))
        tensor.shard, tensor.sharding = shard, (split, dim)
        return tensor

    @classmethod
    def holds(cls, tensor: Tensor, split: Split, dim: int) -> bool:
        """Says whether ``tensor`` is of this class, has not been gathered yet, and is sharded in this way."""
        return isinstance(tensor, cls) and tensor.is_pending and tensor.sharding == (split, dim)

    @staticmethod
    def built(shard: Tensor, split: Split, dim: int) -> Tensor:
        raise NotImplementedError

    def defer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        """Applies, without a gather, the views and casts that FSDP, checkpoints and the loss make of an output."""
        if operator is aten.slice_backward.default and tuple(args[1]) == self.shape:
            form, shard = self._form, self.shard
        elif operator in (aten.view.default, aten.slice.Tensor, aten.detach.default, aten.alias.default):
            form, shard = operator(self._form, *args[1:]), self.shard
        elif operator is aten._to_copy.default and (kwargs.get("device") or self.device) == self.device:
            shard = operator(self.shard, **kwargs)
            form = self._form.to(shard.dtype)
        else:
            return None
        if form.numel() != self.numel():
            return None
        result = self.derived(form, operator, args, kwargs)
        result.shard, result.sharding = shard, self.sharding if form.shape == self.shape else None
        return result


class Whole(_ShardBacked):
    """A layer's output. Reading it is a collective, so it must be gathered before the script gets it."""

    @staticmethod
    def built(shard: Tensor, split: Split, dim: int) -> Tensor:
        return split.gathered(shard, dim)


class WholeGradient(_ShardBacked):
    """The gradient of a layer's output. The layer's backward takes the shard; any other reader gathers it."""

    @staticmethod
    def built(shard: Tensor, split: Split, dim: int) -> Tensor:
        return split.gathered(shard, dim).div_(len(split.sizes))


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, split: Split, dim: int) -> Tensor:
        ctx.sharding = split, dim
        return Whole.of(shard, split, dim)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Any) -> tuple[Tensor | None, ...]:
        split, dim = ctx.sharding
        return (
            grad_output.shard if WholeGradient.holds(grad_output, split, dim) else split.reduced(grad_output, dim),
            None,
            None,
        )


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Whole) -> Tensor:
        ctx.sharding = whole.sharding
        return whole.shard.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return WholeGradient.of(grad_output, *ctx.sharding)


def joined(shard: Tensor, split: Split, dim: int) -> Tensor:
    """Wraps this rank's shard as a ``Whole``, without communication."""
    return _Join.apply(shard, split, dim)  # type: ignore[no-any-return, no-untyped-call]


def differs(whole: Tensor, split: Split) -> bool:
    """Says whether the ranks hold different values, by comparing checksums. It is a collective."""
    if isinstance(whole, Whole):
        return False
    checksum = whole.detach().flatten(0, -2).sum(-1, dtype=torch.float32).abs().cumsum(0).sum()
    checksums = Split(split.group, (1,) * len(split.sizes)).gathered(checksum[None], 0)
    return bool((checksums != checksums[0]).any())


def shard_of(whole: Tensor, split: Split, dim: int, is_own: bool = False) -> Tensor:
    """Returns this rank's shard of a tensor along ``dim``.

    Backward gathers the gradients of all shards, unless ``is_own``: then each rank has computed other values, which the
    gradients of the other ranks do not fit.
    """
    if Whole.holds(whole, split, dim):
        return _Take.apply(whole)  # type: ignore[no-any-return, no-untyped-call]
    if whole.requires_grad and torch.is_grad_enabled() and not is_own:
        return split.scatter(whole, dim)
    return whole.narrow(dim, split.own.start, len(split.own)).contiguous()


def gathered(tensor: Tensor) -> Tensor:
    """Returns a ``Whole`` as a plain tensor, which is a collective, and any other tensor as it is."""
    return tensor.plain() if isinstance(tensor, Whole) else tensor
