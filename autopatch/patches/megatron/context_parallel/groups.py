"""Creates Megatron's context-parallel groups for ``--cp``, and hides them from a script that asked for none."""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, wraps
from typing import Any

import torch.distributed as dist

from autopatch.base.types import Function
from autopatch.parallel import rendezvous
from autopatch.patches import context

_RULE = "context-parallel-megatron.groups"


@dataclass(frozen=True)
class ContextParallelGroups:
    """This rank's context-parallel groups, from one call of ``initialize_model_parallel``."""

    ranks: frozenset[int]  # the global ranks that share this rank's batch
    by_size: dict[int, dist.ProcessGroup]  # a group for each context-parallel size that a block may use
    peers: dict[
        int, dist.ProcessGroup
    ]  # for each smaller size, the ranks at this rank's place in the groups of that size
    are_hidden: bool  # from the script, which asked for no context parallelism
    data_parallel: dist.ProcessGroup  # identifies the call that created these groups
    timeout: timedelta

    @cached_property
    def prepared_to_meet(self) -> dist.ProcessGroup:
        """The group of all the ranks, set up for a rendezvous."""
        rendezvous.prepare(group := self.by_size[len(self.ranks)], self.timeout)
        return group


_latest: ContextParallelGroups | None = None


def current() -> ContextParallelGroups | None:
    """Returns the groups of the current ``initialize_model_parallel``, or None if the script creates its own."""
    from megatron.core import parallel_state

    return _latest if _latest and _latest.data_parallel is parallel_state._DATA_PARALLEL_GROUP else None


def with_context_parallel_groups(original: Function) -> Function:
    """Runs ``initialize_model_parallel`` with ``context_parallel_size`` set to ``--cp``."""
    size, signature = context.cp_size(), inspect.signature(original)
    tower_sizes = sorted({1, *context.tower_sizes().values()} - {size})

    @wraps(original)
    def initialize_model_parallel(*args: Any, **kwargs: Any) -> None:
        global _latest
        from megatron.core import parallel_state as state

        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        _check(given, size)
        are_hidden, given["context_parallel_size"] = given["context_parallel_size"] == 1, size
        if "cp" not in given["order"].lower():
            given["order"] = given["order"].lower().replace("tp", "tp-cp")
        original(*call.args, **call.kwargs)

        ranks, timeout = (
            state.get_context_parallel_global_ranks(),
            timedelta(minutes=given["distributed_timeout_minutes"]),
        )
        stride = ranks[1] - ranks[0]
        by_size = {part: _subgroup(part, stride, timeout) for part in tower_sizes}
        by_size[size] = state.get_context_parallel_group()
        peers = {
            part: _subgroup(size // part, stride * part, timeout) if part > 1 else by_size[size] for part in tower_sizes
        }
        replicas = state.get_data_parallel_group()
        _latest = ContextParallelGroups(frozenset(ranks), by_size, peers, are_hidden, replicas, timeout)
        if are_hidden:
            # The groups that reduce gradients and shard the optimizer and checkpoints still span these ranks.
            state._CONTEXT_PARALLEL_GROUP, state._CONTEXT_PARALLEL_GLOBAL_RANKS = by_size[1], [dist.get_rank()]
            state._TENSOR_AND_CONTEXT_PARALLEL_GROUP = state._TENSOR_MODEL_PARALLEL_GROUP
            state._TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP = state._TENSOR_AND_DATA_PARALLEL_GROUP

    return initialize_model_parallel


def _check(given: dict[str, Any], size: int) -> None:
    if (asked := given["context_parallel_size"]) not in (1, size):
        raise context.refusal(
            _RULE,
            f"--cp is {size}, and the script asks for context_parallel_size={asked}. Drop one, or make them equal.",
        )
    if given.get("hybrid_context_parallel"):
        raise context.refusal(_RULE, "hybrid_context_parallel chooses a size for each batch. Drop it, or --cp.")
    _check_world(dist.get_world_size(), given["tensor_model_parallel_size"], given["pipeline_model_parallel_size"])


def _check_world(world: int, tensor: int, pipeline: int) -> None:
    if world % (needed := tensor * pipeline * context.cp_size()):
        raise context.refusal(
            _RULE,
            f"--cp {context.cp_size()} with tensor-parallel size {tensor} and pipeline size {pipeline} needs a "
            f"multiple of {needed} ranks, and there are {world}. Start it with: torchrun --nproc-per-node {needed} ...",
        )


def _subgroup(size: int, stride: int, timeout: timedelta) -> dist.ProcessGroup:
    """Creates every group of ``size`` ranks, ``stride`` apart, and returns this rank's. All ranks must call it."""
    from megatron.core import parallel_state

    first_ranks = (rank for rank in range(dist.get_world_size()) if rank // stride % size == 0)
    members = [list(range(first, first + size * stride, stride)) for first in first_ranks]
    made: list[dist.ProcessGroup] = [
        parallel_state.create_group(ranks, timeout=timeout, group_desc="TOWER_GROUP") for ranks in members
    ]
    return next(group for group, ranks in zip(made, members, strict=True) if dist.get_rank() in ranks)


def count_groups_as_replicas(original: Function) -> Function:
    """Makes ``validate_args`` count each context-parallel group as one rank when it derives the data-parallel size."""

    @wraps(original)
    def validate_args(args: Any, *rest: Any, **kwargs: Any) -> Any:
        if args.context_parallel_size > 1:
            return original(args, *rest, **kwargs)
        world = args.world_size
        _check_world(world, args.tensor_model_parallel_size, args.pipeline_model_parallel_size)
        args.world_size = world // context.cp_size()
        levels = getattr(args, "hierarchical_context_parallel_sizes", None)
        hides_levels = levels and math.prod(levels) == context.cp_size()  # Megatron compares them with its size of 1
        if hides_levels:
            args.hierarchical_context_parallel_sizes = [1]
        try:
            return original(args, *rest, **kwargs)
        finally:
            args.world_size = world
            if hides_levels:
                args.hierarchical_context_parallel_sizes = levels

    return validate_args
