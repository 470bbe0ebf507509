"""Keeps Megatron's FSDP from doubling the gradients of a data-parallel group that has one rank."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base.types import Function


def sharded_on_one_rank(original: Function) -> Function:
    """Marks the gradient buffer as sharded, as on more ranks, so that each reduction reads a bucket of its own."""

    @wraps(original)
    def __init__(self: Any, ddp_config: Any, *args: Any, **kwargs: Any) -> None:
        holds_gradients = "gradient_scaling_factor" in kwargs
        if holds_gradients and ddp_config.data_parallel_sharding_strategy in ("optim_grads", "optim_grads_params"):
            kwargs["is_data_distributed"] = True
        original(self, ddp_config, *args, **kwargs)

    return __init__
