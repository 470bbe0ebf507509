"""A layer's result, which is whole to all other code. It is gathered only if that reads it: the next layer does not."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from autopatch.kernels.deferred import Deferred, aten, shaped
from autopatch.parallel.split import Split


class _AroundShard(Deferred):
    shard: Tensor
    place: tuple[Split, int] | None  # and the dimension of the tokens; None once that has been reshaped

    @classmethod
    def of(cls, shard: Tensor, split: Split, dim: int) -> _AroundShard:
        shard = shard.detach()
        form = shaped(*shard.shape[:dim], split.total, *shard.shape[dim + 1 :], dtype=shard.dtype)
        tensor = cls(form, shard.device, partial(cls.built, shard, split, dim))
        tensor.shard, tensor.place = shard, (split, dim)
        return tensor

    @classmethod
    def holds(cls, tensor: Tensor, split: Split, dim: int) -> bool:
        return isinstance(tensor, cls) and tensor.is_pending and tensor.place == (split, dim)

    @staticmethod
    def built(shard: Tensor, split: Split, dim: int) -> Tensor:
        raise NotImplementedError

    def defer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        """What FSDP, checkpoints and the loss do to a layer's result."""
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
        result.shard, result.place = shard, self.place if form.shape == self.shape else None
        return result


class Whole(_AroundShard):
    """To read it is a collective, so it must not reach a script unread."""

    @staticmethod
    def built(shard: Tensor, split: Split, dim: int) -> Tensor:
        return split.gathered(shard, dim)


class WholeGradient(_AroundShard):
    """The gradient of a layer's result. It too is whole to any code that reads it, which the layer does not."""

    @staticmethod
    def built(shard: Tensor, split: Split, dim: int) -> Tensor:
        return split.gathered(shard, dim).div_(len(split.sizes))


class _Join(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, shard: Tensor, split: Split, dim: int) -> Tensor:
        ctx.place = split, dim
        return Whole.of(shard, split, dim)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        split, dim = ctx.place
        return gradient.shard if WholeGradient.holds(gradient, split, dim) else split.reduced(gradient, dim), None, None


class _Take(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, whole: Whole) -> Tensor:
        ctx.place = whole.place
        return whole.shard.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return WholeGradient.of(gradient, *ctx.place)


def joined(shard: Tensor, split: Split, dim: int) -> Tensor:
    return _Join.apply(shard, split, dim)


def differs(whole: Tensor, split: Split) -> bool:
    """Whether the ranks hold different values."""
    if isinstance(whole, Whole):
        return False
    sums = whole.detach().flatten(0, -2).sum(-1, dtype=torch.float32).abs().cumsum(0).sum()
    of_each = Split(split.group, (1,) * len(split.sizes)).gathered(sums[None], 0)
    return bool((of_each != of_each[0]).any())


def shard_of(whole: Tensor, split: Split, dim: int, is_own: bool = False) -> Tensor:
    """``is_own`` is for values that this rank alone has computed, so that other ranks' gradients do not fit them."""
    if Whole.holds(whole, split, dim):
        return _Take.apply(whole)
    if whole.requires_grad and torch.is_grad_enabled() and not is_own:
        return split.scatter(whole, dim)
    return whole.narrow(dim, split.own.start, len(split.own)).contiguous()


def gathered(tensor: Tensor) -> Tensor:
    return tensor.plain() if isinstance(tensor, Whole) else tensor
