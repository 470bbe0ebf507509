"""Runs ``DotProductAttention`` on a split sequence: all-to-all, attention on this rank's heads, all-to-all back."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from autopatch.parallel.ulysses import Exchange, Heads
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


def attend(call: AttentionCall, layout: Layout) -> Tensor:
    """Returns attention's output for this rank's tokens, [seq / cp, batch, num_heads * head_dim].

    The call's query, key and value hold this rank's tokens. Its mask, bias and packing cover the whole sequence.
    Packed tensors, and their output, have no batch dimension.
    """
    if not call.suits_the_kernel():
        raise ValueError("the softmax or dropout of attention is hooked or replaced, and no rank has all the weights")
    num_heads = call.query.size(-2)
    exchange = Exchange(layout.split, num_heads, call.key.size(-2))
    parts = (part if part.dim() == 4 else part[:, None] for part in (call.query, call.key, call.value))
    query, key, value = map(layout.to_sequence_order, exchange.to_heads(*parts))

    def local_heads(scores: Tensor | None) -> Tensor | None:
        if scores is None or scores.dim() < 3 or scores.size(-3) == 1:
            return scores
        if scores.size(-3) != num_heads:
            raise ValueError(f"the attention mask or bias is {tuple(scores.shape)}, and there are {num_heads} heads")
        return exchange.heads.of_queries(scores, -3)

    mask = None if call.packed_seq_params is not None else real_mask(call, len(query), len(query))
    output = _LocalHeadsCall(
        call.module, query, key, value, local_heads(mask), call.attn_mask_type, local_heads(call.attention_bias),
        call.packed_seq_params, heads=exchange.heads,
    ).run()  # fmt: skip
    output = exchange.to_tokens(layout.to_rank_order(output).unflatten(2, (query.size(2), -1)))
    return output.reshape(*call.query.shape[:-2], -1)


def real_mask(call: AttentionCall, q_len: int, kv_len: int) -> Tensor | None:
    """Returns the call's mask, or None if the layer stands in for Transformer Engine's and would ignore that mask."""
    filter_mask = getattr(call.module, "real_mask", None)
    mask: Tensor | None = (
        call.attention_mask if filter_mask is None else filter_mask(call.attention_mask, q_len, kv_len)
    )
    return mask
