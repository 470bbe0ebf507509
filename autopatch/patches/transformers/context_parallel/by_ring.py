"""Runs a call of one of transformers' attention functions on the ring, if it is shown to be standard attention.

The ring cannot call that function, as it needs each block's logsumexp. Every rank must decide alike, so the decision
rests only on the function, its options and the mask, which are the same on all.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels import devices
from autopatch.kernels.attention import AttentionOptions, Packing
from autopatch.kernels.memo import TensorMemo
from autopatch.kernels.stock import Stock
from autopatch.parallel import ring
from autopatch.parallel.split import Split, summed
from autopatch.parallel.ulysses import consecutive
from autopatch.patches.fusing import tracing
from autopatch.patches.transformers.context_parallel import flash_calls
from autopatch.patches.transformers.kernels import attention, eager
from autopatch.patches.transformers.kernels.masks import Mask


def attend(
    function: Function, module: nn.Module, split: Split, size: int, memo: TensorMemo, /, *tensors: Any, **keywords: Any
) -> Tensor | Stock:
    """Returns the output for this rank's tokens, [batch, seq, heads, head_dim], or why the ring cannot give it.

    ``tensors`` are the query, key and value of this rank's tokens, and the whole mask. ``memo`` lasts for one forward
    pass of the model.
    """
    *shards, mask = tensors
    if reason := ring.why_not_over(split.group, shards[0].device):
        return Stock(reason)
    whole = [ring.shaped_as_whole(shard, split.total) for shard in shards]
    blank, may_keep_result = None, saves_its_output(function, split, *tensors, **keywords)
    if attention.is_stock(tracing.stock(function), "flash_attention_forward"):
        if isinstance(call := flash_calls.read(tracing.stock(function), module, memo, *whole, mask, **keywords), Stock):
            return call
        options, packing, dtype = call
        shards = [shard.to(dtype) for shard in shards]
    else:
        if all(shard.dtype == torch.float64 for shard in shards):  # no fused kernel gains on it, but the ring serves it
            whole = [ring.shaped_as_whole(shard[:, :, :0].float(), split.total) for shard in shards]
        if isinstance(reading := attention.read(function, module, *whole, mask, **keywords), Stock):
            return reading
        if isinstance(masked := _with_mask(reading.options, mask, memo, len(shards[0]), split.total), Stock):
            return masked
        options, packing = masked
        if mask is not None and mask.is_floating_point():
            blank = eager.blank_rows(options, split.total, split.total)
        if blank is not None and (options.softcap or not reading.is_eager):
            return Stock("its additive mask hides all keys from a query, with soft-capping or under SDPA")

    query, key, value = devices.autocast_inputs(*shards)
    output = ring.attend(
        query.movedim(2, 0), key.movedim(2, 0), value.movedim(2, 0), options, group=split.group,
        positions=consecutive(split), size=size, packing=packing, may_keep_result=may_keep_result,
    ).movedim(0, 2)  # fmt: skip
    if blank is not None:
        own = blank.expand(-1, -1, split.total, -1).narrow(2, split.own.start, len(split.own))
        output = eager.attending_evenly(own, output, query, key, value, options.scale, partial(_over_ranks, split))
    return output.transpose(1, 2)


def saves_its_output(function: Function, split: Split, /, *tensors: Any, **keywords: Any) -> bool:
    """Says whether the function, unsplit, returns what it saves for backward, which no model may then overwrite."""
    query, _, value, _ = tensors
    is_fused = any(attention.is_stock(tracing.stock(function), f"{x}_attention_forward") for x in ("sdpa", "flash"))
    if not is_fused or query.size(3) != value.size(3) or keywords.get("dropout") or devices.is_npu(query):
        return False
    # A kernel lays its output out like the query, and the function copies it unless the tokens come before the heads.
    # A shard of one token does not show the order, and all ranks must agree.
    return min(split.sizes) > 1 and (query.size(1) == 1 or query.stride(2) > query.stride(1))


def _over_ranks(split: Split, mean: Tensor) -> Tensor:
    """Returns the mean over all tokens, given that over this rank's."""
    return summed(mean.float() * (len(split.own) / split.total), split.group).to(mean.dtype)


def _with_mask(
    options: AttentionOptions, mask: Any, memo: TensorMemo, batch: int, total: int
) -> tuple[AttentionOptions, Packing | None] | Stock:
    if mask is None:
        return options, None
    if isinstance(mask, Mask) and mask.shape == (batch, 1, total, total):
        left, right, packing, padding = mask.pattern
        patterned = replace(options, left=left, right=right, attn_mask=padding, shared=mask.shared)
        # One rank alone may have read the mask, and must still come to the plan that the others have.
        if mask.is_pending or _is_unchanged(mask, patterned, packing):
            return patterned, packing
    shared: dict[Hashable, Any]
    attn_mask, shared = memo.get(mask, "for the ring", lambda: (attention.as_attn_mask(mask), {}))
    return attn_mask if isinstance(attn_mask, Stock) else (replace(options, attn_mask=attn_mask, shared=shared), None)


def _is_unchanged(mask: Mask, options: AttentionOptions, packing: Packing | None) -> bool:
    """Says whether a mask that has been built still hides exactly what its pattern does."""
    if isinstance(found := attention.as_attn_mask(mask), Stock):
        return False
    batch, _, total, _ = mask.shape
    lengths = torch.tensor([total] * batch if packing is None else packing.lengths, device=mask.device)
    sequences = torch.repeat_interleave(lengths).view(batch, 1, total, 1)
    hidden, by_options = sequences != sequences.mT, options.mask(total, total, mask.device)
    return found.equal(hidden if by_options is None else hidden | by_options)
