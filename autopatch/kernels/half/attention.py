"""The CPU flash kernel behind SDPA, and its backward, through float32. Tensors are [batch, heads, seq, head_dim]."""

from __future__ import annotations

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from autopatch.kernels import operands
from autopatch.kernels.half import casts

_MIN_WORK = 1 << 15  # multiply-adds for the scores, below which the casts take longer than torch's forward


def why_stock(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> str:
    if key.dim() == 4 and query.numel() * key.size(2) < _MIN_WORK:
        return "a short sequence"
    return operands.why_not_attention(query, key, *args, **kwargs)


def forward(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    return _by_heads(operands.FLASH, (query, key, value), key, (query.dtype, torch.float32), *args, **kwargs)


def backward(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Takes the output's gradient, the query, key, value, output and logsumexp, and then the options."""
    key = args[2]
    return _by_heads(operands.FLASH_BACKWARD, args[:6], key, (key.dtype,) * 3, *args[6:], **kwargs)


def _by_heads(
    operator: OpOverload,
    tensors: tuple[Tensor, ...],
    key: Tensor,
    dtypes: tuple[torch.dtype, ...],
    *args: Any,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """Runs ``operator`` on float32 copies of a few key heads and their query heads at a time. Returns ``dtypes``."""
    batch, kv_heads = key.shape[:2]
    # Backward gives each thread whole key heads, so a tile has the same number for each.
    threads, per_head = torch.get_num_threads(), max(map(Tensor.numel, tensors)) // (batch * kv_heads)
    step = max(1, casts.TILE // per_head // threads) * threads
    if step >= batch * kv_heads:
        mask = None if attn_mask is None else casts.widen(attn_mask)
        results = operator(*map(casts.widen, tensors), *args, attn_mask=mask, scale=scale)
        return tuple(result.to(dtype) for result, dtype in zip(results, dtypes, strict=True))

    def part(tensor: Tensor, samples: slice, heads: slice) -> Tensor:
        group = tensor.size(1) // kv_heads
        return tensor[samples, heads.start * group : heads.stop * group]

    outputs = operands.attention_outputs(operator, tensors)
    masks = None if attn_mask is None else attn_mask.expand(*tensors[0].shape[:3], key.size(2))
    for place in product(operands.spans(batch, max(1, step // kv_heads)), operands.spans(kv_heads, step)):
        mask = None if masks is None else casts.widen(part(masks, *place))
        results = operator(*(casts.widen(part(x, *place)) for x in tensors), *args, attn_mask=mask, scale=scale)
        for output, result in zip(outputs, results, strict=True):
            part(output, *place).copy_(result)
    return outputs
