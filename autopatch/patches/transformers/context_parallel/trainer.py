"""Corrects what ``Trainer`` derives from the world size or the rank by itself, and not through accelerate.

Under ``--cp``, each context-parallel group counts as one data-parallel replica.
"""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base import process
from autopatch.base.types import Function
from autopatch.patches import context, cp_group
from autopatch.patches.arguments import editing
from autopatch.patches.torch import callers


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
    return editing(original, rank=lambda rank: rank // size if rank == process.rank() else rank)


def rebalance_among_groups(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if {"dp_size", "rank", "effective_batch_size"} <= kwargs.keys() and kwargs["dp_size"] == cp_group.world_size():
            kwargs["dp_size"], kwargs["rank"] = cp_group.as_data_parallel(kwargs["dp_size"], kwargs["rank"])
            kwargs["effective_batch_size"] //= context.cp_size()
        original(self, *args, **kwargs)

    return __init__


def count_groups_outside_transformers(original: Function) -> Function:
    """Makes ``TrainingArguments.world_size`` or ``process_index`` count groups, for callers outside transformers.

    transformers itself gets the real values, by which it names files and picks its main process. Only its DeepSpeed
    integration counts groups too.
    """

    @wraps(original)
    def getter(self: Any) -> int:
        value, caller = int(original(self)), callers.calling_module()
        if caller.startswith("transformers.") and caller != "transformers.integrations.deepspeed":
            return value
        return value // context.cp_size() if getattr(self.distributed_state, "num_processes", 1) > 1 else value

    return getter
