"""Rotary embeddings with flash-attn's arguments: tables of half width, offsets, and packed sequences."""

from __future__ import annotations

import torch
from torch import Tensor

from autopatch.kernels import rotary


def rotated(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Rotates the first channels of ``x``: [batch, seq, heads, head_dim], or [total_tokens, heads, head_dim] if packed.

    ``cos`` and ``sin`` are [positions, rotary_dim / 2]. ``offsets`` is the first position, or one for each sequence.
    """
    if x.dim() != (4 if cu_seqlens is None else 3) or cos.dim() != 2 or 2 * cos.size(1) > x.size(-1):
        raise ValueError(f"rotary tables of {tuple(cos.shape)} do not fit an input of {tuple(x.shape)}")
    if cu_seqlens is not None:
        tokens = torch.arange(len(x), device=x.device)
        sequence = (tokens[:, None] >= cu_seqlens[1:-1]).sum(1)
        first = offsets[sequence] if isinstance(offsets, Tensor) else offsets
        positions = (tokens - cu_seqlens[sequence] + first) * (tokens < cu_seqlens[-1])  # padding is not rotated
        return at_positions(x[None], cos[positions][None], sin[positions][None], interleaved)[0]
    if isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.size(1), device=x.device)
        return at_positions(x, cos[positions], sin[positions], interleaved)
    if offsets + x.size(1) > len(cos):
        raise ValueError(f"the rotary tables have {len(cos)} positions, and {offsets + x.size(1)} are needed")
    rows = slice(offsets, offsets + x.size(1))
    return at_positions(x, cos[None, rows], sin[None, rows], interleaved)


def at_positions(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates ``x`` by tables that have a row for each token, [batch or 1, seq or 1, rotary_dim / 2]."""
    width, dtype = 2 * cos.size(-1), torch.promote_types(x.dtype, cos.dtype)
    cos, sin = (
        torch.stack([table, table], -1 if interleaved else -2).flatten(-2)[:, :, None].detach().to(dtype)
        for table in (cos, sin)
    )
    is_whole = width == x.size(-1)
    output = rotary.rotate((x if is_whole else x[..., :width]).to(dtype), cos, sin, interleaved=interleaved).to(x.dtype)
    return output if is_whole else torch.cat([output, x[..., width:]], -1)


def written_into(x: Tensor, result: Tensor) -> Tensor:
    """Gives ``x`` the values of ``result``, and returns the one of them that has the right gradient.

    flash-attn's in-place kernels write without telling autograd, so they also take leaves and the views from ``split``.
    """
    x.data.copy_(result.detach())
    return result if result.requires_grad else x
