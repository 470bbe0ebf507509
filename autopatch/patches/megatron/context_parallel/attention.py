"""A call of ``DotProductAttention`` for this rank's tokens, done on all tokens for this rank's heads."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from autopatch.parallel.ulysses import Exchange, Heads
from autopatch.patches.megatron.context_parallel.layout import Layout
from autopatch.patches.megatron.kernels.attention import AttentionCall

COUNTED_AS = "context-parallel-megatron.blocks"


@dataclass(kw_only=True)
class _SomeHeads(AttentionCall):
    heads: Heads

    @property
    def sinks(self) -> Tensor | None:
        sinks = super().sinks
        return None if sinks is None else self.heads.of_queries(sinks, 0)


def attend(call: AttentionCall, layout: Layout) -> Tensor:
    """The call's mask, bias and packing are those of the whole sequence."""
    if not call.suits_the_kernel():
        raise ValueError("the softmax or dropout of attention is hooked or replaced, and no rank has all the weights")
    heads = call.query.size(-2)
    exchange = Exchange(layout.split, heads, call.key.size(-2))
    # Packed tensors have no batch dimension.
    parts = (part if part.dim() == 4 else part[:, None] for part in (call.query, call.key, call.value))
    query, key, value = map(layout.in_order, exchange.to_heads(*parts))

    def of_own_heads(scores: Tensor | None) -> Tensor | None:
        if scores is None or scores.dim() < 3 or scores.size(-3) == 1:
            return scores
        if scores.size(-3) != heads:
            raise ValueError(f"the attention mask or bias is {tuple(scores.shape)}, and there are {heads} heads")
        return exchange.heads.of_queries(scores, -3)

    mask = None if call.packed_seq_params is not None else real_mask(call, len(query), len(query))
    output = _SomeHeads(
        call.module, query, key, value, of_own_heads(mask), call.attn_mask_type, of_own_heads(call.attention_bias),
        call.packed_seq_params, heads=exchange.heads,
    ).run()  # fmt: skip
    output = exchange.to_tokens(layout.rank_after_rank(output).unflatten(2, (query.size(2), -1)))
    return output.reshape(*call.query.shape[:-2], -1)


def real_mask(call: AttentionCall, queries: int, keys: int) -> Tensor | None:
    """Our stand-in for Transformer Engine's layer passes over some masks."""
    judge = getattr(call.module, "real_mask", None)
    mask: Tensor | None = call.attention_mask if judge is None else judge(call.attention_mask, queries, keys)
    return mask
