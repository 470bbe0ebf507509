"""A rendezvous that tells whether all ranks of a group have reached the same call. A script may make it on only some.

A collective cannot be cancelled, so this uses the key-value store. Each rank appends its arrival to one log, and its
departure if it gives up. All ranks derive the same outcome from the order of that log.
"""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from autopatch.parallel import liveness

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_BLOCKED_GRACE_SECONDS = 3  # another rank's other threads may be one collective ahead for a moment


class Purpose(IntEnum):
    """Says why a rank has come. If ranks differ, the one with the lower value goes on alone and the higher waits."""

    EVALUATION = 0
    EVALUATION_WITH_GRADIENTS = 1
    TRAINING = 2
    BACKWARD = 3


@dataclass
class _GroupState:
    store: Store
    timeout: float
    completed: int = 0  # how many rendezvous have succeeded, which is the same on all ranks of the group
    is_apart: bool = False  # whether evaluations skip the rendezvous, until the next one succeeds


_states: WeakKeyDictionary[dist.ProcessGroup, _GroupState] = WeakKeyDictionary()


def prepare(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Sets up a new group for ``wait_for_group``. ``timeout`` is that of the group's collectives."""
    store = dist.distributed_c10d._get_default_store()
    visit = store.add(f"autopatch/visits/{dist.get_rank()}", 1)  # a launcher's store outlives a restart of the ranks
    prefix = f"autopatch/{dist.get_global_rank(group, 0)}/{group.size()}/{visit}"
    group_store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    _states[group] = _GroupState(group_store, timeout.total_seconds())
    liveness.publish(group_store, group.rank())


def count(group: dist.ProcessGroup) -> int:
    """Returns how many rendezvous of this group have succeeded."""
    return _states[group].completed


def stop_waiting(group: dist.ProcessGroup) -> None:
    """Makes evaluations skip the rendezvous, until one for training or backward succeeds."""
    _states[group].is_apart = True


def wait_for_group(group: dist.ProcessGroup, purpose: Purpose, payload: Any, eval_timeout: float) -> list[Any] | None:
    """Waits for the group, and returns every rank's ``payload`` in rank order, or None if this rank must go on alone.

    ``payload`` must be JSON-serialisable. An evaluation waits for ``eval_timeout`` seconds, and any other purpose as
    long as a collective would. Neither keeps waiting for a rank that is blocked in a collective or has exited.
    """
    state, may_give_up = _states[group], purpose < Purpose.TRAINING
    if state.is_apart and may_give_up:
        return None
    store, rank, key = state.store, group.rank(), f"rendezvous/{state.completed}"
    limit = eval_timeout if may_give_up else state.timeout

    store.append(key, json.dumps([rank, purpose, payload]) + "\n")  # type: ignore[attr-defined]
    started = last_unblocked = time.monotonic()
    while rank in (present := _replay(store.get(key), group.size())) and len(present) < group.size():
        now = time.monotonic()
        absent = set(range(group.size())) - present.keys()
        if now - started < 0.5 or not any(liveness.is_blocked_or_gone(store, other) for other in absent):
            last_unblocked = now
        if now - started > limit or now - last_unblocked > _BLOCKED_GRACE_SECONDS:
            store.append(key, json.dumps([rank, None, None]) + "\n")  # type: ignore[attr-defined]
        else:
            time.sleep(min((now - started) / 20, 0.2))

    state.is_apart = rank not in present
    if state.is_apart:
        return None
    if rank == 0:
        store.delete_key(f"rendezvous/{state.completed - 1}")  # all ranks have read it, as all are here
    state.completed += 1
    return [present[other] for other in range(group.size())]


def _replay(log: bytes, size: int) -> dict[int, Any]:
    """Returns the payloads of the ranks that are waiting, or of all ranks if there was a moment when they all were."""
    present: dict[int, Any] = {}
    highest = 0
    for rank, purpose, payload in map(json.loads, log.splitlines()):
        if purpose is None:
            present.pop(rank, None)
        elif not present or purpose > highest:
            present, highest = {rank: payload}, purpose
        elif purpose == highest:
            present[rank] = payload
        if len(present) == size:
            break
    return present
