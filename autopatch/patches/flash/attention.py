"""Attention with flash-attn's arguments and layouts: [batch, seq, heads, head_dim], or [total_tokens, heads, head_dim].

The last query lines up with the last key, and a query that sees no key gives zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from autopatch.base import outcomes
from autopatch.kernels import attention
from autopatch.kernels.attention import AttentionOptions, Packing
from autopatch.patches import context
from autopatch.patches.flash import compiled

Window = Sequence[int | None]


def refuse_given(rule: str, function: str, **arguments: Any) -> None:
    """Raises for the first of these arguments that is neither None nor zero."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise context.refusal(rule, f"{function} cannot take {name} on this device. Leave that argument out.")


def begin(rule: str, function: str, query: Tensor, deterministic: bool) -> None:
    """Counts a call, and honours ``deterministic``. The CPU's kernel always is; the NPU's has a process-wide switch."""
    outcomes.count_layer(rule, function)
    if deterministic and query.device.type == "npu" and not torch.are_deterministic_algorithms_enabled():
        cause = (
            "on an NPU, deterministic=True needs torch.use_deterministic_algorithms(True), or it may vary by rounding"
        )
        context.warn(f'rule "{rule}": {cause}.')


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> Sequence[Tensor]:
    """Splits [batch, seq, 3, heads, head_dim], or [batch, seq, num_heads_q + 2 * num_kv_heads, head_dim]."""
    if qkv.dim() == 5 and qkv.size(2) == 3:
        return qkv.unbind(2)
    if qkv.dim() != 4 or num_heads_q is None:
        raise ValueError(f"qkv of {tuple(qkv.shape)} must have a dimension of 3, or come with num_heads_q")
    num_kv_heads = (qkv.size(2) - num_heads_q) // 2
    return qkv.split_with_sizes([num_heads_q, num_kv_heads, num_kv_heads], 2)


def options(
    query: Tensor,
    scale: float | None,
    is_causal: bool,
    window: Window | None,
    softcap: float | None = 0.0,
    dropout: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> AttentionOptions:
    left, right = (None if side is None or side < 0 else int(side) for side in window or (None, None))
    return AttentionOptions(
        query.size(-1) ** -0.5 if scale is None else float(scale),
        left,
        0 if is_causal else right,
        sinks=sinks,
        dropout=dropout,
        softcap=float(softcap or 0),
        alibi_slopes=None if alibi_slopes is None else torch.atleast_2d(alibi_slopes.detach()),
    )


def dense(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    _check_dims(4, query, key, value)
    with in_own_dtype(query, key, value):
        output = compiled.attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options)
    return output.transpose(1, 2).contiguous()


def dense_lse(query: Tensor, key: Tensor, options: AttentionOptions) -> Tensor:
    """Returns the softmax's logsumexp, [batch, heads, seq]. As in flash-attn, no gradient flows through it."""
    return attention.log_sum_exp(query.transpose(1, 2), key.transpose(1, 2), options)


def varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Tensor:
    """Attends within each packed sequence. ``seqused`` gives how many of each one's tokens count, if not all do."""
    _check_dims(3, query, key, value)
    with in_own_dtype(query, key, value):
        if torch.compiler.is_compiling() and seqused_q is None and seqused_k is None and compiled.takes(options):
            return compiled.operator(query, key, value, cu_seqlens_q, cu_seqlens_k, options)
        queries, keys = packing(cu_seqlens_q, seqused_q), packing(cu_seqlens_k, seqused_k)
        return _attend_packed(query, key, value, queries, keys, options)


def varlen_lse(
    query: Tensor,
    key: Tensor,
    options: AttentionOptions,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Tensor:
    """Returns the softmax's logsumexp, [heads, total_tokens]."""
    queries, keys = packing(cu_seqlens_q, seqused_q), packing(cu_seqlens_k, seqused_k)
    return attention.packed_log_sum_exp(query, key, queries, keys, options)


def packing(cu_seqlens: Tensor, seqused: Tensor | None = None) -> Packing:
    whole = Packing.from_edges(cu_seqlens.tolist())
    return whole if seqused is None else Packing(whole.starts, seqused.tolist())


def unpaged(key: Tensor, value: Tensor, block_table: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gathers paged caches, [pages, page_size, heads, head_dim], into packed keys and values, with their cu_seqlens."""
    page_size, counts = key.size(1), lengths.tolist()
    places = [torch.arange(count, device=key.device) for count in counts]
    pages = torch.cat([row[each // page_size] for row, each in zip(block_table.long(), places, strict=True)])
    slots = torch.cat(places) % page_size
    return key[pages, slots], value[pages, slots], torch.tensor([0, *accumulate(counts)], device="cpu")


def _attend_packed(*arguments: Any) -> Tensor:
    if torch.compiler.is_compiling():  # each batch's lengths would be compiled anew
        return torch.compiler.disable(attention.attend_packed)(*arguments)  # type: ignore[no-any-return]
    return attention.attend_packed(*arguments)


def _check_dims(dims: int, *tensors: Tensor) -> None:
    if any(tensor.dim() != dims for tensor in tensors):
        layout = "[batch, seq, heads, head_dim]" if dims == 4 else "[total_tokens, heads, head_dim]"
        raise ValueError(f"query, key and value must be {layout}, and are {[tuple(each.shape) for each in tensors]}")


def in_own_dtype(query: Tensor, key: Tensor, value: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast off, which flash-attn does not follow. It stays on for inputs that it would give one dtype."""
    device_type = query.device.type
    if not torch.is_autocast_enabled(device_type) or not query.dtype == key.dtype == value.dtype:
        return nullcontext()
    return torch.autocast(device_type, enabled=False)
