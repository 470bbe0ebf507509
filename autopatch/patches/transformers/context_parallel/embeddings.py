"""Looks up only this rank's tokens in an embedding. What the model then does to each token stays on the shard too."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.parallel.split import Split
from autopatch.patches import whole
from autopatch.patches.transformers.context_parallel import scope

RULE = "context-parallel-transformers.embedding"


def of_own_tokens(original: Function) -> Function:
    """Wraps ``F.embedding``, which in a split call returns a ``Whole`` for the ids of the batch's tokens."""

    @wraps(original)
    def embedding(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        active = None if torch.compiler.is_compiling() else scope.current()
        if not isinstance(active, scope.CallScope) or type(input) is not Tensor:
            return original(input, weight, *args, **kwargs)
        call, (batch, length) = active.call, active.tokens
        if input.shape not in ((batch, length), (1, length), (length,)):
            return original(input, weight, *args, **kwargs)
        reason = call.why_ends_are_whole or _why_whole(weight, *args, **kwargs)
        outcomes.count_layer(RULE, "Embedding", reason)
        if reason:
            return original(input, weight, *args, **kwargs)
        split, dim, call.was_split = Split.even(call.group, length), input.dim() - 1, True
        with call.region.part() as close:
            shard = close(original(whole.shard_of(input, split, dim), weight, *args, **kwargs))
        return whole.joined(shard, split, dim, is_wary=call.may_differ_by_chance)

    return embedding


def _why_whole(
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> str:
    if max_norm is not None or scale_grad_by_freq:
        return "its max_norm or scale_grad_by_freq needs all tokens"
    if sparse:
        return "its gradient is sparse"  # which NCCL and HCCL cannot average
    is_stored = type(weight) in (Tensor, nn.Parameter) and whole.is_stored(weight)
    return "" if is_stored else "its table is not a plain parameter"
