"""Groups of neighbouring ranks, each of which shares its sequences."""

from __future__ import annotations

from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from autopatch.parallel import rendezvous

_made: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()  # for each default group, by size


def neighbours(size: int, timeout: timedelta | None = None) -> Any:
    """This rank's group. The first call for a size makes every such group, so all ranks must make it together."""
    groups = _made.setdefault(dist.group.WORLD, {})
    if size not in groups:
        groups[size] = dist.new_subgroups(size, timeout=timeout)[0]
        rendezvous.prepare(groups[size], timeout or dist.default_pg_timeout)
    return groups[size]
