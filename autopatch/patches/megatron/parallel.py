"""Tensor and pipeline parallelism."""

from __future__ import annotations

from functools import wraps
from typing import Any

from torch import Tensor

from autopatch.patches import context
from autopatch.patches.arguments import Function


def reduce_contiguous(original: Function) -> Function:
    @wraps(original)
    def _reduce(input_: Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(input_.contiguous(), *args, **kwargs)

    return _reduce


def whole_expert_bias(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.is_expert and self.bias is not None:
            self.bias.sequence_parallel = False

    return __init__


def refuse_context_parallelism(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if config.context_parallel_size > 1:
            raise context.refusal(
                "megatron-parallel.context-parallel-size",
                f"context_parallel_size={config.context_parallel_size} needs the attention of Transformer Engine, "
                "and this model is built without it. Set it to 1.",
            )
        original(self, config, *args, **kwargs)

    return __init__
