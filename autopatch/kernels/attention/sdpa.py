"""Attention on the fused kernels of torch's SDPA, for CPU and CUDA. Tensors are [batch, heads, seq, head_dim]."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from autopatch.kernels.attention.options import AttentionOptions, unmask_empty_rows


def needs_square_mask(options: AttentionOptions, q_len: int, kv_len: int) -> bool:
    """Says whether SDPA would build a [q_len, kv_len] float mask, and save it for backward."""
    masks = [mask for mask in (options.attn_mask, options.bias) if mask is not None]
    if options.has_window:
        return not is_plain_causal(options, q_len, kv_len)
    return any(mask.size(-2) > 1 for mask in masks)


def is_plain_causal(options: AttentionOptions, q_len: int, kv_len: int) -> bool:
    unmasked = options.attn_mask is None and options.bias is None
    return unmasked and options.left is None and options.right == 0 and q_len == kv_len


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor | None:
    """Runs SDPA, or returns None if no fused kernel fits. SDPA's math fallback would build all the scores."""
    batch, num_heads, q_len, head_dim = query.shape
    num_kv_heads, kv_len, v_head_dim = value.shape[1:]
    if query.device.type not in ("cpu", "cuda") or options.changes_scores:
        return None
    if q_len == 1 and (head_dim != v_head_dim or options.sinks is not None):
        return None  # padding head_dim would copy the whole KV cache to save one row of scores
    if options.sinks is not None:
        return _with_sink_as_key(query, key, value, options)
    query, key, value = pad_to_same_head_dim(query, key, value)

    causal = is_plain_causal(options, q_len, kv_len)
    attn_mask = None if causal else options.mask(q_len, kv_len, query.device)
    mask, fully_masked = None if options.bias is None else options.bias.to(query.dtype), None
    if attn_mask is not None:
        attn_mask, fully_masked = unmask_empty_rows(attn_mask)
        mask = ~attn_mask if mask is None else torch.where(attn_mask, -torch.inf, mask)
    if mask is not None:
        mask = mask.expand(-1, -1, -1, kv_len)
    if q_len == 1 and (mask is None or mask.size(1) == 1):
        query = query.reshape(batch, num_kv_heads, num_heads // num_kv_heads, -1)  # reads each key once per GQA group

    arguments = (query, key, value, mask, options.dropout, causal)
    keywords: dict[str, Any] = {"scale": options.scale, "enable_gqa": query.size(1) != num_kv_heads}
    if torch._fused_sdp_choice(*arguments, **keywords) == SDPBackend.MATH.value:
        return None
    output = F.scaled_dot_product_attention(*arguments, **keywords).reshape(batch, num_heads, q_len, -1)
    output = output if head_dim <= v_head_dim else output[..., :v_head_dim]
    return output if fully_masked is None else output.masked_fill(fully_masked, 0)


def _with_sink_as_key(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor | None:
    """Emulates attention sinks with an extra first key, whose value is zero.

    That key is 1 in an extra channel and 0 elsewhere, and each query holds ``sink / scale`` there, so their score is
    the sink.
    """
    assert options.sinks is not None
    q_len, kv_len, head_dim = query.size(2), key.size(2), query.size(3)
    extra_channels = 8 - head_dim % 8  # CUDA's kernels take multiples of 8
    channel = (options.sinks / options.scale).to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:3], 1)
    query = F.pad(torch.cat([query, channel], -1), (0, extra_channels - 1))
    key, value = F.pad(key, (0, extra_channels, 1, 0)), F.pad(value, (0, 0, 1, 0))
    key[:, :, 0, head_dim] = 1
    if is_plain_causal(options, q_len, kv_len):  # an extra query keeps the causal mask square
        output = attend(F.pad(query, (0, 0, 1, 0)), key, value, replace(options, sinks=None))
        return None if output is None else output[:, :, 1:]
    attn_mask, bias = (
        None if mask is None else F.pad(mask.expand(-1, -1, -1, kv_len), (1, 0))
        for mask in (options.mask(q_len, kv_len, query.device), options.bias)
    )
    return attend(
        query, key, value, AttentionOptions(options.scale, attn_mask=attn_mask, bias=bias, dropout=options.dropout)
    )


def pad_to_same_head_dim(*parts: Tensor, multiple_of: int = 1) -> Iterator[Tensor]:
    """Yields the tensors, zero-padded to one head_dim and with a stride of 1 along it."""
    head_dim = max([part.size(-1) for part in parts])
    head_dim += -head_dim % multiple_of
    for part in parts:
        part = part if part.size(-1) == head_dim else F.pad(part, (0, head_dim - part.size(-1)))
        yield part if part.stride(-1) == 1 else part.contiguous()


def unpadded(result: Tensor, like: Tensor) -> Tensor:
    """Cuts a kernel's result back to the head_dim of ``like``. Detached, it is no view for autograd to guard."""
    return result if result.size(-1) == like.size(-1) else result[..., : like.size(-1)].detach()
