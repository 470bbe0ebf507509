"""Keeps a norm of the script's own on shards, if a dry run shows that it treats each token by itself."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches.megatron import memory
from autopatch.patches.megatron.context_parallel import shard
from autopatch.patches.memory.replays import Call
from autopatch.patches.memory.structure import Structure


def unless_per_token(
    norm: Any, verdicts: dict[bool, bool], on_a_shard: Function, whole: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls one of two forwards of the norm. ``verdicts`` keeps the choice for training and for evaluation."""
    if shard.current() is None or len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
        return whole(*args, **kwargs)
    if norm.training not in verdicts:
        verdicts[norm.training] = _is_per_token(norm, on_a_shard, args[0])
    return (on_a_shard if verdicts[norm.training] else whole)(*args)


def _is_per_token(norm: Any, forward: Function, x: Tensor) -> bool:
    from autopatch.patches.memory import mlps  # most models need not import its tracker

    def on_rows(_norm: Any, rows: Tensor) -> Any:  # the dry run's input has three dimensions
        return forward(rows.view(-1, *x.shape[1:])).flatten(1).unsqueeze(1)

    call = Call(on_rows, norm, (x.detach().reshape(len(x), 1, -1),), {})
    with shard.working_on(None):
        return not mlps.dry_runs(memory.library(), call, Structure(norm), {})
