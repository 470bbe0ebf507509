"""Attention of some queries to some of the keys, outside autograd, for a caller that merges the results.

Each block of keys gives an output and a logsumexp. Over all blocks, ``lse = logsumexp(each lse)`` and ``output =
sum(exp(each lse - lse) * each output)``. Given those two, ``backward`` returns one block's share of the gradients.

Tensors are [batch, heads, seq, head_dim]. The options are the block's own, as ``AttentionOptions.within`` gives them,
so a side of the window may be negative. Sinks belong to no block: the caller adds them to the merged logsumexp. Nothing
here follows autocast or makes a host sync.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.attention import blocks, cpu, cuda, npu, tiles
from autopatch.kernels.attention.options import AttentionOptions


class State(NamedTuple):
    """Holds what backward needs to draw the same dropout masks. It is small, and keeps no input alive."""

    kernel: tiles.Kernel
    draws: list[Any]


class Partial(NamedTuple):
    output: Tensor  # [batch, num_heads, q_len, v_head_dim], in the query's dtype; zero for a query that sees no key
    lse: Tensor  # [batch, num_heads, q_len], in float32 or wider; -inf for a query that sees no key
    state: State


@torch.no_grad()
def forward(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Partial:
    options = _checked(query, key, value, options)
    kernel = cuda.kernel_for(query, key, value, options) if query.device.type == "cuda" else None
    kernel = kernel or _kernel(query, value, options)
    with torch.autocast(query.device.type, enabled=False):
        output, lse, draws = tiles.forward(kernel, query, key, value, options)
    if kernel is cpu.KERNEL and (blank := options.blank_rows(query.size(2), key.size(2))) is not None:
        lse = lse.masked_fill(blank[..., 0], -torch.inf)  # torch's kernel gives them 0
    return Partial(output, lse, State(kernel, draws))


@torch.no_grad()
def backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    options: AttentionOptions,
    state: State | None,
    *,
    grad_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns this block's share of the gradients of query, key and value, each in its input's dtype or wider.

    ``output`` and ``lse`` are the merged ones, over all blocks and sinks. ``state`` is the one that ``forward`` gave
    for this block. Without dropout it may be None, which is slower on CUDA. The gradient of ``options.bias`` is added
    to ``grad_bias``, which has the bias's shape.
    """
    options = _checked(query, key, value, options)
    if not (grad_output.shape == output.shape == (*lse.shape, value.size(3)) and lse.shape == query.shape[:3]):
        shapes = ", ".join(str(tuple(part.shape)) for part in (output, grad_output, lse))
        raise ValueError(f"the output, its gradient and lse are {shapes}, for queries of {tuple(query.shape)}")
    if state is None and options.dropout:
        raise ValueError("attention with dropout needs the state that its forward pass gave")
    if grad_bias is not None:
        if options.bias is None or options.bias.shape != grad_bias.shape:
            raise ValueError(f"grad_bias is {tuple(grad_bias.shape)}, and there is no attention bias of that shape")
        options = replace(options, bias=options.bias.detach().requires_grad_())
    elif options.bias is not None and options.bias.requires_grad:
        raise ValueError("the attention bias requires a gradient, so pass grad_bias, or detach the bias")

    kernel, draws = state or (_kernel(query, value, options), [])
    lse = lse.to(torch.promote_types(query.dtype, torch.float32))
    lse = lse.masked_fill(lse == -torch.inf, tiles.NO_WEIGHTS)
    with torch.autocast(query.device.type, enabled=False):
        grad_query, grad_key, grad_value = tiles.backward(
            kernel, grad_output.to(query.dtype), query, key, value, output.to(query.dtype), lse, options, draws,
            grad_bias,
        )  # fmt: skip
    return grad_query, grad_key, grad_value


def _checked(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> AttentionOptions:
    options.check(query, key, value)
    if options.sinks is not None:
        raise ValueError("a block of attention takes no sinks, as they must count once for all blocks")
    return replace(options, shared=None)  # what it holds is about the whole mask


def _kernel(query: Tensor, value: Tensor, options: AttentionOptions) -> tiles.Kernel:
    """Chooses among the kernels whose backward needs nothing of the forward but its dropout."""
    if devices.is_npu(query) and npu.supports(query, value, options):
        return npu.KERNEL
    return cpu.KERNEL if cpu.supports(query, options) else blocks.KERNEL
