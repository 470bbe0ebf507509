"""Whether the ranks of a group have all come to one call. A script may make a call on some ranks only.

A collective cannot be taken back, so ranks meet in the store. Each adds its arrival, and perhaps its departure, to one
log, and all read the same outcome from that log's order.
"""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from autopatch.parallel import liveness

_SURELY_ELSEWHERE_SECONDS = 3  # a peer's other threads may be ahead by a collective for a moment


class Purpose(IntEnum):
    """Of ranks that have come for different ones, the lower goes on alone and the higher waits."""

    EVALUATION = 0
    EVALUATION_WITH_GRADIENTS = 1
    TRAINING = 2
    BACKWARD = 3


@dataclass
class _History:
    store: Any
    timeout: float
    meetings: int = 0  # the same on all ranks of the group
    is_apart: bool = False


_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()


def prepare(group: Any, timeout: timedelta) -> None:
    store = dist.distributed_c10d._get_default_store()
    visit = store.add(f"autopatch/visits/{dist.get_rank()}", 1)  # a launcher's store outlives a restart of the ranks
    own = dist.PrefixStore(f"autopatch/{dist.get_global_rank(group, 0)}/{group.size()}/{visit}", store)
    _histories[group] = _History(own, timeout.total_seconds())
    liveness.publish(own, group.rank())


def count(group: Any) -> int:
    return _histories[group].meetings


def part_ways(group: Any) -> None:
    """No evaluation waits for the others again before all have next met."""
    _histories[group].is_apart = True


def meet(group: Any, purpose: Purpose, note: Any, patience: float) -> list[Any] | None:
    """Every rank's note, in the order of the ranks, or None if this rank is on its own.

    An evaluation waits for ``patience`` seconds. Anything else waits as long as a collective would. Neither waits
    for a rank that is itself waiting somewhere else, or has ended.
    """
    history, may_give_up = _histories[group], purpose < Purpose.TRAINING
    if history.is_apart and may_give_up:
        return None
    store, rank, key = history.store, group.rank(), f"meeting/{history.meetings}"
    limit = patience if may_give_up else history.timeout

    store.append(key, json.dumps([rank, purpose, note]) + "\n")
    started = hopeful = time.monotonic()
    while rank in (present := _replay(store.get(key), group.size())) and len(present) < group.size():
        now = time.monotonic()
        absent = set(range(group.size())) - present.keys()
        if now - started < 0.5 or not any(liveness.is_elsewhere(store, peer) for peer in absent):
            hopeful = now
        if now - started > limit or now - hopeful > _SURELY_ELSEWHERE_SECONDS:
            store.append(key, json.dumps([rank, None, None]) + "\n")
        else:
            time.sleep(min((now - started) / 20, 0.2))

    history.is_apart = rank not in present
    if history.is_apart:
        return None
    if rank == 0:
        store.delete_key(f"meeting/{history.meetings - 1}")  # all have read it, as all have come to this one
    history.meetings += 1
    return [present[peer] for peer in range(group.size())]


def _replay(log: bytes, size: int) -> dict[int, Any]:
    """The notes of the ranks that are waiting, or of all ranks if there was a moment when they all were."""
    present: dict[int, Any] = {}
    highest = 0
    for rank, purpose, note in map(json.loads, log.splitlines()):
        if purpose is None:
            present.pop(rank, None)
        elif not present or purpose > highest:
            present, highest = {rank: note}, purpose
        elif purpose == highest:
            present[rank] = note
        if len(present) == size:
            break
    return present
