"""Tells attention, rotary embeddings and MoE routers which part of the sequence their block is running on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.parallel.gradients import Region
from autopatch.parallel.split import Split
from autopatch.patches import context
from autopatch.patches.megatron.context_parallel import attention
from autopatch.patches.megatron.context_parallel.layout import Layout
from autopatch.patches.megatron.kernels.attention import AttentionCall


@dataclass(frozen=True)
class Shard:
    """This rank's part of the sequence, in one forward pass of a block."""

    tower: str  # the block's name, for messages
    split: Split  # of the block's input, which sequence parallelism may have cut already
    layout: Layout  # of the tokens that attention sees
    packed: Any  # the script's packed_seq_params
    region: Region  # averages the gradients of the outside tensors that the block reads

    @property
    def is_packed(self) -> bool:
        return self.packed is not None and self.packed.qkv_format == "thd"

    def packed_for_rotary(self) -> Any:
        """Returns ``packed_seq_params`` with this rank's tokens as one sequence, so rotary reads its table in order."""
        if not self.is_packed:
            return self.packed
        cu_seqlens = self.packed.cu_seqlens_q.new_tensor([0, len(self.layout.split.own)])
        return replace(
            self.packed, **{f"cu_seqlens_{kind}": cu_seqlens for kind in ("q", "kv", "q_padded", "kv_padded")}
        )

    def rotary_table(self, table: Any) -> Any:
        """Selects the rotary table's row for each of this rank's tokens.

        A tuple holds the tables of queries and keys, or one table and a scale.
        """
        if isinstance(table, tuple):
            return tuple(map(self.rotary_table, table))
        if not torch.is_tensor(table):
            return table
        total = self.layout.split.total
        if not self.is_packed or len(table) == total:  # Megatron's own test for a table with a row per packed token
            return self.layout.local_part(table)
        padded = self.packed.cu_seqlens_q_padded
        cu_seqlens = (self.packed.cu_seqlens_q if padded is None else padded).to(table.device, torch.long)
        positions = self.layout.local_part(torch.arange(total, device=table.device))
        return table[positions - cu_seqlens[torch.searchsorted(cu_seqlens, positions, right=True) - 1]]


_current: ContextVar[Shard | None] = ContextVar("shard", default=None)


@contextmanager
def working_on(shard: Shard | None) -> Iterator[None]:
    token = _current.set(shard)
    try:
        yield
    finally:
        _current.reset(token)


def also_in_recompute(original: Function) -> Function:
    """Wraps Megatron's ``checkpoint`` so that recomputation in backward sees the shard that the forward pass saw."""

    @wraps(original)
    def checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
        if (shard := _current.get()) is None:
            return original(working_on(None)(function), *args, **kwargs)

        def run(*inputs: Any) -> Any:  # in backward, the inputs are detached leaves that hold this rank's tokens
            with working_on(shard), shard.region.part(list(filter(torch.is_tensor, tree_leaves(inputs)))) as close:
                return tree_map_only(Tensor, close, function(*inputs))

        return original(run, *args, **kwargs)

    return checkpoint


def prepare(block: Any) -> None:
    """Patches the block's attention, rotary and router instances. Their classes, and so other blocks, are untouched."""
    from megatron.core.transformer.attention import Attention
    from megatron.core.transformer.moe.router import Router

    for module in block.modules():
        if isinstance(module, Attention) and module.attention_type != "cross":
            module.core_attention.forward = partial(_attend, module.core_attention)
            if (rotary := getattr(module, "rotary_pos_emb", None)) is not None:  # latent attention has its own
                rotary.forward = partial(_rotary, rotary)
        elif isinstance(module, Router):
            module.routing = partial(_route, module)


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    if (shard := _current.get()) is None:
        return type(module).forward(module, *args, **kwargs)
    try:
        output = attention.attend(
            replace(AttentionCall(module, *args, **kwargs), packed_seq_params=shard.packed), shard.layout
        )
    except ValueError as error:
        raise context.refusal(
            attention.COUNTED_AS, f"in {shard.tower}, layer {module.layer_number}, {error}."
        ) from None
    outcomes.count_layer(attention.COUNTED_AS, shard.tower)
    return output


def _rotary(module: Any, length: int, *args: Any, **kwargs: Any) -> Any:
    if (shard := _current.get()) is None:
        return type(module).forward(module, length, *args, **kwargs)
    length = shard.layout.split.total if shard.packed is None else length
    return shard.rotary_table(type(module).forward(module, length, *args, **kwargs))


def _route(router: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Routes the whole sequence, and returns the probabilities and routing map of this rank's tokens."""
    # Load-balancing losses, capacity and Sinkhorn depend on all tokens, and the logits are cheap to gather.
    if (shard := _current.get()) is None:
        return type(router).routing(router, logits, *args, **kwargs)
    own, batch = shard.split.own, logits.size(1)
    routed = type(router).routing(router, shard.split.gather(logits, 0), *args, **kwargs)
    return tuple(part[own.start * batch : own.stop * batch].clone() for part in routed)
