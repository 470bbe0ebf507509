"""Tells a slow rank from one that will never reach a rendezvous, as it is blocked in a collective or has exited.

A blocked rank cannot say so, so a background thread writes to the store how many collectives the rank has started in
each process group.
"""

from __future__ import annotations

import atexit
import json
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_INTERVAL_SECONDS = 1


def _collective_counts() -> dict[str, int]:
    counts = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError, ValueError):  # not every backend counts, and a group may just have been destroyed
            counts[f"{name} {dist.get_global_rank(group, 0)}"] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def _start_time(pid: int) -> str:
    """Returns the start time of a live process, which tells it from a later one with its pid, or "" if none."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return "" if state == "Z" else fields[18]
    return ""


def _machine() -> str:
    """Returns an id of this machine and pid namespace, or "" if there is no /proc."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return ""


def publish(store: Store, rank: int) -> None:
    """Starts the thread that writes this rank's counts to the store, until the default group or the process ends."""
    stop, pid, world = threading.Event(), os.getpid(), weakref.ref(dist.group.WORLD)

    store.set(f"process/{rank}", json.dumps([_machine(), pid, _start_time(pid)]))

    def watch() -> None:
        written = None
        with suppress(RuntimeError):  # the process that holds the store may end first
            while not stop.wait(_INTERVAL_SECONDS) and dist.is_initialized() and dist.group.WORLD is world():
                if (counts := _collective_counts()) != written:
                    store.set(f"rank/{rank}", json.dumps(written := counts))
            store.set(f"rank/{rank}", "null")

    def finish() -> None:
        if os.getpid() == pid:
            stop.set()
            thread.join(_INTERVAL_SECONDS)

    thread = threading.Thread(target=watch, name="autopatch liveness", daemon=True)
    thread.start()
    atexit.register(finish)


def is_blocked_or_gone(store: Store, rank: int) -> bool:
    """Says whether ``rank`` has exited, or has started a collective that this rank has not."""
    if store.check([f"process/{rank}"]):  # a killed process cannot report its exit
        machine, pid, start_time = json.loads(store.get(f"process/{rank}"))
        if machine and machine == _machine() and start_time != _start_time(pid):
            return True
    if not store.check([f"rank/{rank}"]):
        return False
    theirs = json.loads(store.get(f"rank/{rank}"))
    return theirs is None or any(theirs.get(name, 0) > count for name, count in _collective_counts().items())
