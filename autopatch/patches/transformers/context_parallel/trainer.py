"""What ``Trainer`` works out from the world size or the rank by itself, and not through accelerate."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.patches import context, peers
from autopatch.patches.arguments import Function, editing


def batch_of_groups(original: Function) -> Function:
    @wraps(original)
    def get_total_train_batch_size(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) // context.cp_size()

    return get_total_train_batch_size


def flops_of_own_share(original: Function) -> Function:
    @wraps(original)
    def store_flos(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.current_flos /= context.cp_size()
        return original(self, *args, **kwargs)

    return store_flos


def seed_for_each_group(original: Function) -> Function:
    size = context.cp_size()
    return editing(original, rank=lambda rank: rank // size)


def rebalance_among_groups(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if {"dp_size", "rank", "effective_batch_size"} <= kwargs.keys() and kwargs["dp_size"] == peers.world_size():
            kwargs["dp_size"], kwargs["rank"] = peers.as_data_parallel(kwargs["dp_size"], kwargs["rank"])
            kwargs["effective_batch_size"] //= context.cp_size()
        original(self, *args, **kwargs)

    return __init__
