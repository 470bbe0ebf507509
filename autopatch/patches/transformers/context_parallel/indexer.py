"""Splits sparse attention: its indexer picks the top-k keys for this rank's queries, from the keys of all ranks."""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.fusing import layers
from autopatch.patches.transformers.context_parallel import RULE, scope
from autopatch.patches.transformers.context_parallel.attention import ShardScope
from autopatch.patches.transformers.context_parallel.proof import DryRunScope


def adapt(layer: nn.Module) -> None:
    """Wraps the indexer's two functions in the Python modules that define the layer, as each model has its own copy."""
    for name in {base.__module__ for module in layer.modules() for base in type(module).__mro__}:
        source = sys.modules.get(name)
        for function_name, wrap in (("prepare_indexer_keys", _all_keys), ("select_indexer_tokens", _own_queries)):
            function: Any = getattr(source, "__dict__", {}).get(function_name)
            if layers.lacks(function, RULE):
                context.assign(source, function_name, layers.looking_like(function, wrap(function), RULE))


def _all_keys(original: Function) -> Function:
    def prepare_indexer_keys(keys: Tensor, *args: Any, **kwargs: Any) -> Any:
        active = scope.current()
        if isinstance(active, DryRunScope):
            active.must_be_per_token(keys)
            return keys
        return original(active.split.gather(keys, 1) if isinstance(active, ShardScope) else keys, *args, **kwargs)

    return prepare_indexer_keys


def _own_queries(original: Function) -> Function:
    def select_indexer_tokens(scores: Tensor, attention_mask: Tensor, budget: int, *args: Any, **kwargs: Any) -> Any:
        """Picks ``budget`` keys for each of this rank's queries.

        Here ``attention_mask`` is a running count of real tokens up to the last query, which jumps where a packed
        sequence starts.
        """
        active = scope.current()
        if isinstance(active, DryRunScope):
            return scores.new_zeros(*scores.shape[:-1], budget, dtype=torch.int32)
        if isinstance(active, ShardScope):
            own, lead = active.split.own, attention_mask.size(-1) - active.split.total
            attention_mask = attention_mask[..., : lead + own.stop].contiguous()
            # The original would miss a sequence's start that lies before this shard.
            before = torch.atleast_2d(attention_mask)[:, lead - 1 : lead + own.start]
            starts = torch.where(before.diff(dim=1, prepend=before[:, :1]) > 1, before - 1, 0).amax(1)
            candidates = torch.arange(scores.size(-1), device=scores.device)
            scores = scores.masked_fill(candidates < starts[:, None, None], -torch.inf)
        return original(scores, attention_mask, budget, *args, **kwargs)

    return select_indexer_tokens


def mask_for_all_queries(original: Function) -> Function:
    """Wraps ``build_attention_mask_from_topk``, to build the mask from the indices of all ranks' queries."""

    @wraps(original)
    def build_attention_mask_from_topk(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        active = scope.current()
        if isinstance(active, DryRunScope):
            return None
        if isinstance(active, ShardScope):
            whole = active.split.gather(topk_indices, topk_indices.dim() - 2)
            active.wholes[id(topk_indices)] = topk_indices, whole
            topk_indices, kv_length = whole, active.split.total
        return original(config, topk_indices, query_states, kv_length)

    return build_attention_mask_from_topk
