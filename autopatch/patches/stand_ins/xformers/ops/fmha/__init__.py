"""xformers' ``memory_efficient_attention`` on the attention kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autopatch.base import outcomes
from autopatch.kernels import attention
from autopatch.kernels.attention import AttentionOptions
from autopatch.patches import context
from autopatch.patches.flash import compiled
from autopatch.patches.flash.attention import in_own_dtype

from . import attn_bias
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask, LowerTriangularMaskWithTensorBias

__all__ = ["AttentionBias", "BlockDiagonalMask", "LowerTriangularMask", "attn_bias", "memory_efficient_attention"]

_RULE = "device-attention.xformers"
# The argument op picks one of several GPU kernels, which all compute the same.
AttentionOp = tuple[Any, Any]
MemoryEfficientAttentionCutlassOp = ("cutlass", "cutlass")
MemoryEfficientAttentionCutlassFwdFlashBwOp = ("cutlass", "flash")
MemoryEfficientAttentionFlashAttentionOp = ("flash", "flash")


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attends on [batch, seq, heads, head_dim]. The heads may be left out, or be two dimensions: groups and heads."""
    if not query.dim() == key.dim() == value.dim() in (3, 4, 5):
        raise ValueError(f"query, key and value of {[tuple(each.shape) for each in (query, key, value)]} do not fit")
    outcomes.count_layer(_RULE, "memory_efficient_attention")
    q, k, v = map(_heads_first, (query, key, value))
    options = AttentionOptions(query.size(-1) ** -0.5 if scale is None else scale, dropout=p)
    with in_own_dtype(q, k, v):
        output = _attend(q, k, v, attn_bias, options)
    return output.transpose(1, 2).reshape(*query.shape[:-1], -1).to(output_dtype or output.dtype).contiguous()


def memory_efficient_attention_forward(*args: Any, **kwargs: Any) -> Tensor:
    with torch.no_grad():
        return memory_efficient_attention(*args, **kwargs)


def _heads_first(x: Tensor) -> Tensor:
    return x[:, None] if x.dim() == 3 else x.flatten(2, -2).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | AttentionBias | None, options: AttentionOptions) -> Tensor:
    if bias is None:
        return compiled.attend(q, k, v, options)
    if isinstance(bias, Tensor):
        return compiled.attend(q, k, v, _with_bias(options, bias))
    if not isinstance(bias, AttentionBias) or type(bias).__module__ != AttentionBias.__module__:
        raise context.refusal(_RULE, f"memory_efficient_attention cannot take an attn_bias of {type(bias).__name__}.")
    left, right = bias._window()
    banded = replace(options, left=left, right=right)
    if isinstance(bias, BlockDiagonalMask):
        queries, keys = (attention.Packing.from_edges(each.seqstart_py) for each in (bias.q_seqinfo, bias.k_seqinfo))
        if (len(q), sum(queries.lengths), sum(keys.lengths)) != (1, q.size(2), k.size(2)):
            raise ValueError(f"a {type(bias).__name__} needs a batch of 1 that has all of its sequences' tokens")
        if not bias._is_top_left or queries == keys:
            q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
            return attention.attend_packed(q, k, v, queries, keys, banded).transpose(0, 1)[None]
    elif not bias._is_top_left or q.size(2) == k.size(2):
        extra = bias._bias if isinstance(bias, LowerTriangularMaskWithTensorBias) else None
        return compiled.attend(q, k, v, banded if extra is None else _with_bias(banded, extra))
    # The kernel's windows line up at the bottom right.
    return compiled.attend(q, k, v, _with_bias(options, bias.materialize((q.size(2), k.size(2)), q.dtype, q.device)))


def _with_bias(options: AttentionOptions, bias: Tensor) -> AttentionOptions:
    if not bias.is_floating_point():
        raise ValueError(f"attn_bias is added to the scores, so it cannot be {bias.dtype}")
    bias = bias.flatten(1, 2) if bias.dim() == 5 else bias[:, None] if bias.dim() == 3 else bias
    bias = bias.reshape(*[1] * (4 - bias.dim()), *bias.shape)
    hidden = bias.isneginf()  # as a mask, so that a query that sees no key gives zeros
    return replace(options, attn_mask=hidden, bias=bias.masked_fill(hidden, 0))
