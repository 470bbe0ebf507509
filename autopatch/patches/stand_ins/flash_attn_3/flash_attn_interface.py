"""Stands in for flash-attn 3.

``num_splits``, ``pack_gqa``, ``sm_margin``, ``max_seqlen`` and ``scheduler_metadata`` only tune the GPU's kernels.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autopatch.patches import context
from autopatch.patches.flash import attention, kv_cache
from autopatch.patches.flash.attention import Window

_RULE = "device-flash-attn.flash-attn-3"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attends on [batch, seq, heads, head_dim] tensors."""
    _begin("flash_attn_func", q, deterministic, qv, q_descale, k_descale, v_descale, attention_chunk)
    options = attention.options(q, softmax_scale, causal, window_size, softcap)
    output = attention.dense(q, k, v, options)
    return (output, attention.dense_lse(q, k, options)) if return_attn_probs else output


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attends within each packed sequence of [total_tokens, heads, head_dim] tensors."""
    _begin("flash_attn_varlen_func", q, deterministic, qv, q_descale, k_descale, v_descale, attention_chunk)
    options = attention.options(q, softmax_scale, causal, window_size, softcap)
    lengths = (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    output = attention.varlen(q, k, v, options, *lengths)
    return (output, attention.varlen_lse(q, k, options, *lengths)) if return_attn_probs else output


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Takes [batch, seq, 3, heads, head_dim], or with ``num_heads_q`` the three side by side along the heads."""
    q, k, v = attention.split_qkv(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends ``k`` and ``v`` to the caches in place, and attends to the caches."""
    name = "flash_attn_with_kvcache"
    _begin(name, q, False, qv, q_descale, k_descale, v_descale, attention_chunk)
    attention.refuse_given(_RULE, name, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new)
    cache = kv_cache.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    rotation = kv_cache.rotation_of(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    options = attention.options(q, softmax_scale, causal, window_size, softcap)
    output, lse = kv_cache.attend(q, k, v, cache, rotation, options, return_softmax_lse)
    # The last two are the partial results of a split over the keys, of which there is none.
    return output if lse is None else (output, lse, None, None)


def _begin(function: str, q: Tensor, deterministic: bool, *unserved: Any) -> None:
    attention.begin(_RULE, function, q, deterministic)
    names = ("qv", "q_descale", "k_descale", "v_descale", "attention_chunk")
    attention.refuse_given(_RULE, function, **dict(zip(names, unserved, strict=True)))
    if q.element_size() == 1:
        raise context.refusal(_RULE, f"{function} cannot take {q.dtype} on this device. Use bfloat16.")
