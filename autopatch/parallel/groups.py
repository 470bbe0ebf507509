"""Creates the context-parallel groups: runs of consecutive ranks that split the same sequences."""

from __future__ import annotations

from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from autopatch.parallel import rendezvous

# This rank's groups, by default process group and then by size.
_groups: WeakKeyDictionary[Any, dict[int, dist.ProcessGroup]] = WeakKeyDictionary()


def context_parallel_group(size: int, timeout: timedelta | None = None) -> dist.ProcessGroup:
    """Returns this rank's group of ``size`` consecutive ranks.

    The first call for a size creates all such groups, so every rank of the job must make it.
    """
    groups = _groups.setdefault(dist.group.WORLD, {})
    if size not in groups:
        groups[size] = dist.new_subgroups(size, timeout=timeout)[0]
        rendezvous.prepare(groups[size], timeout or dist.default_pg_timeout)
    return groups[size]
