"""flash-attn's rotary embeddings. Tensors are [batch, seq, heads, head_dim], and tables [positions, rotary_dim / 2]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from autopatch.kernels.rotary import by_formula
from autopatch.patches import context
from autopatch.patches.flash import attention, rotary

from ..ops.triton.rotary import apply_rotary

_RULE = "device-flash-attn.flash-attn-2"


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates the queries and the keys in place. The keys may have tables of their own."""
    q, k, v = attention.split_qkv(qkv, num_heads_q)
    q = rotary.rotated(q, cos, sin, interleaved, seqlen_offsets)
    k = rotary.rotated(k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, interleaved, seqlen_offsets)
    return rotary.written_into(qkv, torch.stack([q, k, v], 2) if qkv.dim() == 5 else torch.cat([q, k, v], 2))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates the keys of [batch, seq, 2, heads, head_dim] in place."""
    k, v = kv.unbind(2)
    return rotary.written_into(kv, torch.stack([rotary.rotated(k, cos, sin, interleaved, seqlen_offsets), v], 2))


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels (a, b) into (-b, a)."""
    pair_axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    return torch.stack([-second, first], pair_axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates by tables with one row for each token, and perhaps a batch dimension. The tables get gradients too."""
    cos, sin = (torch.stack([each, each], -1 if interleaved else -2).flatten(-2)[..., None, :] for each in (cos, sin))
    turned, rest = x.tensor_split([cos.size(-1)], -1)
    return torch.cat([by_formula(turned, cos, sin, interleaved=interleaved), rest], -1)


class RotaryEmbedding(nn.Module):
    """Keeps the tables, and rotates in place. With ``scale_base`` it is xPos, which also scales by the position.

    Subclasses in other projects use its private attributes, so those have flash-attn's names too.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if not pos_idx_in_fp32:
            raise context.refusal(_RULE, "RotaryEmbedding cannot take pos_idx_in_fp32=False. Leave that argument out.")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32 = True
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._channel_fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _channel_fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._channel_fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        fits = table is not None and seqlen <= self._seq_len_cached and (table.device, table.dtype) == (device, dtype)
        if fits and not (self.training and table.is_inference()):
            return
        # A model that was cast to half precision has a rounded copy of the frequencies.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(positions.device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            growth = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / growth).to(dtype), (sin / growth).to(dtype)
            cos, sin = cos * growth, sin * growth
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates packed ``qkv``, or else queries and ``kv``. A tensor of offsets needs ``max_seqlen`` too."""
        if max_seqlen is None and isinstance(seqlen_offset, int):
            max_seqlen = seqlen_offset + qkv.size(1)
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        for_queries = (self._cos_cached, self._sin_cached)
        for_keys = for_queries if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_queries, *for_keys, self.interleaved, seqlen_offset, num_heads_q)
        return (
            apply_rotary_emb(qkv, *for_queries, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, *for_keys, self.interleaved, seqlen_offset),
        )
