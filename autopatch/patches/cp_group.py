"""The context-parallel group under ``--cp``, its method of attention, and the data-parallel size and rank."""

from __future__ import annotations

import math
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from autopatch.base import outcomes, process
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


def ring_size(ranks: int, num_heads: int, asked: int = 0) -> int:
    """Returns the size of the ring in a group of ``ranks``, where 1 is Ulysses alone.

    ``asked`` is the size that the script's own flags choose, or 0. The setting ``cp_ring`` overrides it.
    """
    from autopatch.parallel import ring  # it imports the kernels, which a script that only makes groups need not

    chosen = int(context.setting("cp_ring"))
    if chosen and context.cp_size() % ranks == 0:  # a tower may have fewer ranks than --cp
        return math.gcd(chosen, ranks)
    size = chosen or asked or ring.default_size(ranks, num_heads)
    if ranks % size:
        name = f"cp_ring={size}" if chosen else f"a ring of {size}"
        raise ValueError(f"{name} does not divide the context-parallel size, {ranks}")
    return size


def count_attention(rule: str, layer: str, ranks: int, size: int, why_not: str = "", *, asked: bool = False) -> None:
    """Counts one call of attention in the report under its method, and tells the user of each new method once.

    With ``why_not``, the ring of ``size`` could not take the call, and Ulysses did. That is a warning if the user chose
    the ring, by ``cp_ring`` or as ``asked`` says.
    """
    method = _method(ranks, size)
    outcomes.count_layer(rule, f"{layer}, by {method}", why_not and f"Ulysses ran instead: {why_not}")
    if not why_not:
        _inform_once(f"context-parallel attention runs by {method}.")
        return
    message = f"{layer} runs by {_method(ranks, 1)}, and not by {method}: {why_not}."
    (context.warn if asked or context.setting("cp_ring") else _inform_once)(message)


def _method(ranks: int, size: int) -> str:
    if size == 1:
        return f"Ulysses on {ranks} ranks"
    return f"a ring of {size} ranks" if size == ranks else f"a ring of {size} Ulysses groups of {ranks // size} ranks"


_inform_once = cache(context.inform)
