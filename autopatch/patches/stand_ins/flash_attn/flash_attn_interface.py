"""The attention functions of flash-attn 2.

``num_splits`` and ``max_seqlen`` only tune the GPU's kernels.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopatch.base import outcomes
from autopatch.patches import context
from autopatch.patches.flash import attention, kv_cache
from autopatch.patches.flash.attention import Window
from autopatch.patches.stand_ins import unserved

_RULE = "device-flash-attn.flash-attn-2"
# Ring-attention packages import the kernels' own forward and backward, even for a run that uses no ring.
__getattr__ = unserved.names(
    _RULE, __name__, "To split sequences over ranks, use --cp.", lambda name: name.startswith(("_flash_", "_wrapped_"))
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attends on [batch, seq, heads, head_dim] tensors."""
    _begin("flash_attn_func", q, dropout_p, deterministic, return_attn_probs)
    options = attention.options(q, softmax_scale, causal, window_size, softcap, dropout_p, alibi_slopes)
    output = attention.dense(q, k, v, options)
    return (output, _as_flash_2(attention.dense_lse(q, k, options)), q.new_empty(0)) if return_attn_probs else output


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attends within each packed sequence of [total_tokens, heads, head_dim] tensors."""
    _begin("flash_attn_varlen_func", q, dropout_p, deterministic, return_attn_probs)
    options = attention.options(q, softmax_scale, causal, window_size, softcap, dropout_p, alibi_slopes)
    if block_table is not None:
        k, v, cu_seqlens_k = attention.unpaged(k, v, block_table, cu_seqlens_k[1:] - cu_seqlens_k[:-1])
    output = attention.varlen(q, k, v, options, cu_seqlens_q, cu_seqlens_k)
    if not return_attn_probs:
        return output
    return output, _as_flash_2(attention.varlen_lse(q, k, options, cu_seqlens_q, cu_seqlens_k)), q.new_empty(0)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Takes [batch, seq, 3, heads, head_dim], and then the other arguments of ``flash_attn_func``."""
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """Takes [total_tokens, 3, heads, head_dim], and then the other arguments of ``flash_attn_varlen_func``."""
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends ``k`` and ``v`` to the caches in place, and attends to the caches."""
    outcomes.count_layer(_RULE, "flash_attn_with_kvcache")
    cache = kv_cache.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    rotation = kv_cache.rotation_of(rotary_cos, rotary_sin, rotary_interleaved)
    options = attention.options(q, softmax_scale, causal, window_size, softcap, alibi_slopes=alibi_slopes)
    output, lse = kv_cache.attend(q, k, v, cache, rotation, options, return_softmax_lse)
    return output if lse is None else (output, _as_flash_2(lse))


def _begin(function: str, q: Tensor, dropout: float, deterministic: bool, returns_probabilities: bool) -> None:
    attention.begin(_RULE, function, q, deterministic)
    if returns_probabilities and dropout > 0:
        cause = "cannot take return_attn_probs together with dropout_p, as the kernel keeps no dropout mask."
        raise context.refusal(_RULE, f"{function} {cause}")


def _as_flash_2(lse: Tensor) -> Tensor:
    """flash-attn 2 gives +inf for a query that sees no key."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)
