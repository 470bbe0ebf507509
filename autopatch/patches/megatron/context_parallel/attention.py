"""Runs ``DotProductAttention`` on a split sequence: by Ulysses, by a ring, or by a ring of Ulysses groups."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autopatch.kernels.attention import AttentionOptions, Packing
from autopatch.parallel import ring
from autopatch.parallel.split import summed
from autopatch.parallel.ulysses import Exchange, Heads
from autopatch.patches import cp_group
from autopatch.patches.megatron.context_parallel import methods
from autopatch.patches.megatron.context_parallel.layout import Layout
from autopatch.patches.megatron.kernels.attention import AttentionCall

COUNTED_AS = "context-parallel-megatron.blocks"


@dataclass(kw_only=True)
class _LocalHeadsCall(AttentionCall):
    heads: Heads

    @property
    def sinks(self) -> Tensor | None:
        sinks = super().sinks
        return None if sinks is None else self.heads.of_queries(sinks, 0)


@dataclass(kw_only=True)
class _RingCall(AttentionCall):
    """Has this rank's tokens, with a batch dimension, and the mask and packing of the whole sequence."""

    layout: Layout
    size: int

    @property
    def lengths(self) -> tuple[int, int]:
        return self.layout.split.total, self.layout.split.total

    def _attend(self, options: AttentionOptions, packing: Packing | None = None) -> Tensor:
        return ring.attend(
            self.query, self.key, self.value, options, group=self.layout.group, positions=self.layout.positions,
            size=self.size, packing=packing,
        )  # fmt: skip

    def _batched(self, options: AttentionOptions) -> Tensor:
        output = self._attend(options)
        if (fully_masked := self._fully_masked_rows(options)) is None:
            return output
        rows = fully_masked if fully_masked.size(2) == 1 else self.layout.local_part(fully_masked, 2)
        total = summed(self.value.sum(0, dtype=torch.promote_types(output.dtype, torch.float32)), self.layout.group)
        mean = (total / self.layout.split.total).repeat_interleave(self.query.size(2) // self.value.size(2), 1)
        return torch.where(rows.permute(2, 0, 1, 3), mean.to(output.dtype), output)

    def _by_document(self, documents: Packing, options: AttentionOptions) -> Tensor:
        return self._attend(options, documents)

    def _packed(self, options: AttentionOptions) -> Tensor:
        return self._attend(options, self.packings()[0])


def ring_size(module: Any, ranks: int, num_heads: int) -> int:
    """Returns the size of the layer's ring, which is 1 for Ulysses alone. Raises ``ValueError`` for a bad choice."""
    return cp_group.ring_size(ranks, num_heads, methods.asked_ring_size(module, ranks))


def attend(call: AttentionCall, layout: Layout, rule: str = COUNTED_AS) -> Tensor:
    """Returns attention's output for this rank's tokens, [seq / cp, batch, num_heads * head_dim].

    The call's query, key and value hold this rank's tokens. Its mask, bias and packing cover the whole sequence.
    Packed tensors, and their output, have no batch dimension.
    """
    if not call.suits_the_kernel():
        raise ValueError("the softmax or dropout of attention is hooked or replaced, and no rank has all the weights")
    ranks, total = layout.group.size(), layout.split.total
    query, key, value = (part if part.dim() == 4 else part[:, None] for part in (call.query, call.key, call.value))
    mask = None if call.packed_seq_params is not None else real_mask(call, total, total)
    for scores in (mask, call.attention_bias):
        if scores is not None and scores.dim() >= 3 and scores.size(-3) not in (1, query.size(2)):
            raise ValueError(
                f"the attention mask or bias is {tuple(scores.shape)}, and there are {query.size(2)} heads"
            )
    whole = replace(call, query=query, key=key, value=value, attention_mask=mask)
    size, why_not = ring_size(call.module, ranks, query.size(2)), ""
    if size > 1 and call.packed_seq_params is not None and operator.ne(*call.packings()):
        why_not = "its queries and keys are packed differently"
    is_asked = bool(methods.asked_ring_size(call.module, ranks))
    cp_group.count_attention(rule, type(call.module).__name__, ranks, size, why_not, asked=is_asked)
    if size == 1 or why_not:
        output = _by_ulysses(whole, layout)
    else:
        output = _RingCall(**vars(whole), layout=layout, size=size).run()
    return output.reshape(*call.query.shape[:-2], -1)


def _by_ulysses(call: AttentionCall, layout: Layout) -> Tensor:
    exchange = Exchange(layout.split, call.query.size(2), call.key.size(2), positions=layout.positions)
    query, key, value = exchange.to_heads(call.query, call.key, call.value)

    def local_heads(scores: Tensor | None) -> Tensor | None:
        if scores is None or scores.dim() < 3 or scores.size(-3) == 1:
            return scores
        return exchange.heads.of_queries(scores, -3)

    output = _LocalHeadsCall(
        call.module, query, key, value, local_heads(call.attention_mask), call.attn_mask_type,
        local_heads(call.attention_bias), call.packed_seq_params, heads=exchange.heads,
    ).run()  # fmt: skip
    return exchange.to_tokens(output.unflatten(2, (query.size(2), -1)), is_saved=True)


def real_mask(call: AttentionCall, q_len: int, kv_len: int) -> Tensor | None:
    """Returns the call's mask, or None if the layer stands in for Transformer Engine's and would ignore that mask."""
    filter_mask = getattr(call.module, "real_mask", None)
    mask: Tensor | None = (
        call.attention_mask if filter_mask is None else filter_mask(call.attention_mask, q_len, kv_len)
    )
    return mask
