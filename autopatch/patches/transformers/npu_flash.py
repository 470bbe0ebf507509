"""Implements, with the attention kernel, the functions that transformers calls for ``flash_attention_2`` on an NPU.

transformers reads these signatures, and silently leaves out a window or sinks that they do not name. The last query
lines up with the last key, as in flash-attn.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from torch import Tensor

from autopatch.kernels.attention import AttentionOptions, Packing, attend, attend_packed
from autopatch.patches import context

_RULE = "device-transformers.flash-attention"


def padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
    **_unused: Any,
) -> Tensor:
    """Stands in for ``flash_attn_func``. The inputs and the output are [batch, seq, heads, head_dim]."""
    options = _options(q, dropout_p, softmax_scale, causal, window_size, softcap, s_aux)
    return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options).transpose(1, 2).contiguous()


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
    **_unused: Any,
) -> Tensor:
    """Stands in for ``flash_attn_varlen_func``. The inputs and the output are [total_tokens, heads, head_dim]."""
    options = _options(q, dropout_p, softmax_scale, causal, window_size, softcap, s_aux)
    return attend_packed(q, k, v, _packing(cu_seqlens_q), _packing(cu_seqlens_k), options)


def _packing(cu_seqlens: Tensor) -> Packing:
    edges = cu_seqlens.tolist()
    return Packing(edges[:-1], [stop - start for start, stop in pairwise(edges)])


def _options(
    query: Tensor,
    dropout: float,
    scale: float | None,
    is_causal: bool,
    window: tuple[int, int],
    softcap: float,
    sinks: Tensor | None,
) -> AttentionOptions:
    if softcap:
        cause = "the NPU's attention operator has no soft-capping. Use attn_implementation='eager'."
        raise context.refusal(_RULE, cause)
    left, right = (None if side < 0 else side for side in window)
    scale = query.size(-1) ** -0.5 if scale is None else scale
    return AttentionOptions(scale, left, 0 if is_causal else right, sinks=sinks, dropout=dropout)
