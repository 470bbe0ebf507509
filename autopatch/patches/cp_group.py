"""The context-parallel group under ``--cp``, and the data-parallel size and rank that follow from it."""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist

from autopatch.base import process
from autopatch.parallel import groups
from autopatch.patches import context


def world_size() -> int:
    """Returns the number of ranks in the job, and raises unless ``--cp`` divides it."""
    size = dist.get_world_size() if dist.is_initialized() else process.world_size()
    context.check_world_size(context.cp_size(), size)
    assert size is not None
    return int(size)


def group(timeout: timedelta | None = None) -> dist.ProcessGroup:
    """Returns this rank's context-parallel group. The first call creates the groups, so every rank must make it."""
    world_size()
    cp_group: dist.ProcessGroup = groups.context_parallel_group(context.cp_size(), timeout)
    return cp_group


def as_data_parallel(count: int | None, rank: int | None) -> tuple[int, int]:
    """Converts a sampler's ``(num_replicas, rank)`` so that each context-parallel group counts as one replica.

    None means the job's own value. A ``count`` other than the world size is the script's choice, and is kept.
    """
    world, size = world_size(), context.cp_size()
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else process.rank() or 0
    return (world // size, rank // size) if count is None or count == world else (count, rank)
