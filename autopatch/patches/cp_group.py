"""The ranks that share each sequence under ``--cp``, and the data-parallel job that a script sees in their place."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from autopatch.base import process
from autopatch.parallel import groups
from autopatch.patches import context


def world_size() -> int:
    """Raises unless ``--cp`` divides it."""
    size = dist.get_world_size() if dist.is_initialized() else process.world_size()
    context.check_world_size(context.cp_size(), size)
    assert size is not None
    return int(size)


def group(timeout: timedelta | None = None) -> Any:
    world_size()
    return groups.neighbours(context.cp_size(), timeout)


def as_data_parallel(count: int | None, rank: int | None) -> tuple[int, int]:
    """From a number of replicas and a rank among them, None being the whole job's. Other numbers are the script's."""
    world, size = world_size(), context.cp_size()
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else process.rank() or 0
    return (world // size, rank // size) if count is None or count == world else (count, rank)
