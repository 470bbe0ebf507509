"""Serves ``attn_implementation="flash_attention_2"`` and its relatives with the attention kernel.

transformers' own code still unpads, packs and casts. Only the functions that it would take from flash-attn are ours.
"""

from __future__ import annotations

from functools import wraps
from typing import Any

from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches.flash import attention
from autopatch.patches.flash.attention import Window
from autopatch.patches.transformers.flash_names import FLASH_2, is_flash

_RULE = "device-transformers.flash-functions"


def our_functions(original: Function) -> Function:
    @wraps(original)
    def lazy_imports(implementation: Any = None, *args: Any, **kwargs: Any) -> Any:
        if implementation is not None and not is_flash(implementation):
            return original(implementation, *args, **kwargs)
        _, _, *others = original(FLASH_2, *args, **kwargs)
        return padded, packed, *others

    return lazy_imports


# transformers reads these two signatures, and silently leaves out a window or sinks that they do not name.


def padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
    deterministic: bool = False,
    **_tuning: Any,
) -> Tensor:
    """Is ``flash_attn_func`` with attention sinks. The inputs and the output are [batch, seq, heads, head_dim]."""
    attention.begin(_RULE, "flash_attn_func", q, deterministic)
    options = attention.options(q, softmax_scale, causal, window_size, softcap, dropout_p, sinks=s_aux)
    return attention.dense(q, k, v, options)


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
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
    deterministic: bool = False,
    **_tuning: Any,
) -> Tensor:
    """Is ``flash_attn_varlen_func`` with attention sinks, on [total_tokens, heads, head_dim]."""
    attention.begin(_RULE, "flash_attn_varlen_func", q, deterministic)
    options = attention.options(q, softmax_scale, causal, window_size, softcap, dropout_p, sinks=s_aux)
    return attention.varlen(q, k, v, options, cu_seqlens_q, cu_seqlens_k)
