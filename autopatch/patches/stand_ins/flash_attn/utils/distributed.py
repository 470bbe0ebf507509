"""flash-attn's differentiable collectives, along the first dimension."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from autopatch.kernels.gradients import TensorFunction

_Collective = Callable[[Tensor, Any], Tensor]


def all_gather(input_: Tensor, process_group: Any) -> Tensor:
    return _Paired.apply(input_, process_group, _gathered, _scattered)


def reduce_scatter(input_: Tensor, process_group: Any) -> Tensor:
    return _Paired.apply(input_, process_group, _scattered, _gathered)


def all_reduce(input_: Tensor, process_group: Any) -> Tensor:
    """Sums over the ranks. Each is taken to have the whole gradient already, so backward sends nothing."""
    return _Paired.apply(input_, process_group, _summed, lambda gradient, _: gradient)


def _gathered(x: Tensor, group: Any) -> Tensor:
    output = x.new_empty(len(x) * dist.get_world_size(group), *x.shape[1:])
    dist.all_gather_into_tensor(output, x.contiguous(), group=group)
    return output


def _scattered(x: Tensor, group: Any) -> Tensor:
    output = x.new_empty(len(x) // dist.get_world_size(group), *x.shape[1:])
    dist.reduce_scatter_tensor(output, x.contiguous(), group=group)
    return output


def _summed(x: Tensor, group: Any) -> Tensor:
    x = x.contiguous()
    dist.all_reduce(x, group=group)
    return x


class _Paired(TensorFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, forward: _Collective, backward: _Collective) -> Tensor:
        ctx.group, ctx.collective = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.collective(grad_output, ctx.group), None, None, None
