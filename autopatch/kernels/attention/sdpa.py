"""Attention by torch's fused kernels, where one of them takes the call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from autopatch.kernels.attention.options import AttentionOptions, open_blank_rows


def needs_square_mask(options: AttentionOptions, queries: int, keys: int) -> bool:
    """Whether SDPA would build, and keep for backward, a float for each query and key."""
    masks = [mask for mask in (options.attn_mask, options.bias) if mask is not None]
    if options.has_band:
        return not _is_plain_causal(options, queries, keys)
    return any(mask.size(-2) > 1 for mask in masks)


def _is_plain_causal(options: AttentionOptions, queries: int, keys: int) -> bool:
    unmasked = options.attn_mask is None and options.bias is None
    return unmasked and options.left is None and options.right == 0 and queries == keys


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor | None:
    """None where SDPA would build the scores and repeat the key heads."""
    batch, heads, queries, width = query.shape
    groups, keys, value_width = value.shape[1:]
    if query.device.type not in ("cpu", "cuda"):
        return None
    if queries == 1 and (width != value_width or options.sinks is not None):
        return None  # padding would copy the whole cache to save one row of scores
    if options.sinks is not None:
        return _with_sink_as_key(query, key, value, options)
    query, key, value = equally_wide(query, key, value)

    causal = _is_plain_causal(options, queries, keys)
    attn_mask = None if causal else options.mask(queries, keys, query.device)
    mask, blank = None if options.bias is None else options.bias.to(query.dtype), None
    if attn_mask is not None:
        attn_mask, blank = open_blank_rows(attn_mask)
        mask = ~attn_mask if mask is None else torch.where(attn_mask, -torch.inf, mask)
    if mask is not None:
        mask = mask.expand(-1, -1, -1, keys)
    if queries == 1 and (mask is None or mask.size(1) == 1):
        query = query.reshape(batch, groups, heads // groups, -1)  # so each key is read once, not once a head

    arguments = (query, key, value, mask, options.dropout, causal)
    keywords = {"scale": options.scale, "enable_gqa": query.size(1) != groups}
    if torch._fused_sdp_choice(*arguments, **keywords) == SDPBackend.MATH.value:
        return None
    output = F.scaled_dot_product_attention(*arguments, **keywords).reshape(batch, heads, queries, -1)
    output = output if width <= value_width else output[..., :value_width]
    return output if blank is None else output.masked_fill(blank, 0)


def _with_sink_as_key(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor | None:
    """A first key, of value zero, that a further channel of each query scores with the sink."""
    assert options.sinks is not None
    queries, keys, width = query.size(2), key.size(2), query.size(3)
    spare = 8 - width % 8  # CUDA's kernels take multiples of 8
    channel = (options.sinks / options.scale).to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:3], 1)
    query = F.pad(torch.cat([query, channel], -1), (0, spare - 1))
    key, value = F.pad(key, (0, spare, 1, 0)), F.pad(value, (0, 0, 1, 0))
    key[:, :, 0, width] = 1
    if _is_plain_causal(options, queries, keys):  # one more query keeps the triangle square
        output = attend(F.pad(query, (0, 0, 1, 0)), key, value, replace(options, sinks=None))
        return None if output is None else output[:, :, 1:]
    attn_mask, bias = (
        None if mask is None else F.pad(mask.expand(-1, -1, -1, keys), (1, 0))
        for mask in (options.mask(queries, keys, query.device), options.bias)
    )
    return attend(
        query, key, value, AttentionOptions(options.scale, attn_mask=attn_mask, bias=bias, dropout=options.dropout)
    )


def equally_wide(query: Tensor, key: Tensor, value: Tensor) -> Iterator[Tensor]:
    width = max(query.size(-1), value.size(-1))
    for part in (query, key, value):
        part = part if part.size(-1) == width else F.pad(part, (0, width - part.size(-1)))
        yield part if part.stride(-1) == 1 else part.contiguous()
