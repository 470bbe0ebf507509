"""A block of attention on the two CUDA kernels behind SDPA, which give the logsumexp and take a merged one back.

They get only what torch's own context parallelism gives them: a block with no mask, or a square causal one. Tensors are
[batch, heads, seq, head_dim].
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels.attention import sdpa, tiles
from autopatch.kernels.attention.options import AttentionOptions

_ALIGNMENT = 8  # of head_dim
aten = torch.ops.aten


def kernel_for(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> tiles.Kernel | None:
    """Returns the first kernel that can take a call on this GPU, or None."""
    if options.changes_scores or options.attn_mask is not None or options.bias is not None or options.dropout >= 1:
        return None
    if options.has_window and not sdpa.is_plain_causal(options, query.size(2), key.size(2)):
        return None
    with torch.inference_mode(False), torch.enable_grad():  # some GPUs have only the forward for large heads
        head_dim = max(query.size(3), value.size(3))
        sample = query.new_empty(1, 1, 2, head_dim + -head_dim % _ALIGNMENT, requires_grad=True)
        call = torch.backends.cuda.SDPAParams(sample, sample, sample, None, options.dropout, options.has_window, False)
        if torch.backends.cuda.can_use_flash_attention(call):
            return FLASH
        return EFFICIENT if torch.backends.cuda.can_use_efficient_attention(call) else None


def _whole(query: Tensor, key: Tensor, options: AttentionOptions) -> Iterator[tiles.Tile]:
    keywords = {"dropout_p": options.dropout, "is_causal": options.has_window, "scale": options.scale}
    yield slice(0, query.size(2)), slice(0, key.size(2)), keywords


def _operands(*parts: Tensor) -> list[Tensor]:
    """Pads the tensors, and lays them out as [batch, seq, heads, head_dim], which the kernels' backward assumes."""
    padded = sdpa.pad_to_same_head_dim(*parts, multiple_of=_ALIGNMENT)
    return [part.transpose(1, 2).contiguous().transpose(1, 2) for part in padded]


def _flash(query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, Tensor, Any]:
    output, lse, *rest = aten._scaled_dot_product_flash_attention(*_operands(query, key, value), **keywords)
    names = ("cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset")
    return sdpa.unpadded(output, value), lse, dict(zip(names, rest, strict=False))


def _flash_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    keywords: dict[str, Any],
    saved: dict[str, Any],
) -> list[Tensor]:
    grads = aten._scaled_dot_product_flash_attention_backward(
        *_operands(grad_output, query, key, value, output), lse.contiguous(), **saved, **keywords
    )
    return list(map(sdpa.unpadded, grads, (query, key, value)))


def _for_each_head(query: Tensor, *parts: Tensor) -> list[Tensor]:
    """Repeats keys and values, since the memory-efficient kernel has no GQA."""
    group = query.size(1) // parts[0].size(1)
    return [query, *(part if group == 1 else part.repeat_interleave(group, 1) for part in parts)]


def _efficient(query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, Tensor, Any]:
    output, lse, seed, offset = aten._scaled_dot_product_efficient_attention(
        *_operands(*_for_each_head(query, key, value)), attn_bias=None, compute_log_sumexp=True, **keywords
    )
    return sdpa.unpadded(output, value), lse[:, :, : query.size(2)], (lse.size(2), seed, offset)


def _efficient_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    keywords: dict[str, Any],
    saved: tuple[int, Tensor, Tensor],
) -> list[Tensor]:
    padded_len, seed, offset = saved  # the kernel's logsumexp has a multiple of 32 rows
    *inputs, output = _operands(grad_output, *_for_each_head(query, key, value), output)
    lse = F.pad(lse, (0, padded_len - lse.size(2)), value=tiles.NO_WEIGHTS).contiguous()
    grad_query, *grads, _ = aten._scaled_dot_product_efficient_attention_backward(
        *inputs, None, output, lse, seed, offset, grad_input_mask=[True, True, True, False], **keywords
    )
    grads = [grad.unflatten(1, (key.size(1), -1)).sum(2, dtype=torch.float32) for grad in grads]
    return list(map(sdpa.unpadded, (grad_query, *grads), (query, key, value)))


FLASH = tiles.Kernel(_whole, _flash, _flash_backward)
EFFICIENT = tiles.Kernel(_whole, _efficient, _efficient_backward)
