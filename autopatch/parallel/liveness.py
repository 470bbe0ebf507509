"""Tells a rank that is only slow from one that will never come, because it waits in a collective or has ended.

A rank that waits cannot say so, so a thread writes to the store how many collectives it has started in each group.
"""

from __future__ import annotations

import atexit
import json
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

_INTERVAL_SECONDS = 1


def _started() -> dict[str, int]:
    counts = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError, ValueError):  # a back end need not count, and a group may just have been destroyed
            counts[f"{name} {dist.get_global_rank(group, 0)}"] = group._get_sequence_number_for_group()
    return counts


def _identity(process: int) -> str:
    """Of a live process on this machine, among this process's process ids. Empty if there is none."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
        return "" if state == "Z" else fields[18]  # when it started
    return ""


def _machine() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return ""


def publish(store: Any, rank: int) -> None:
    """From now on, until the default group or the process ends."""
    stop, process, world = threading.Event(), os.getpid(), weakref.ref(dist.group.WORLD)

    store.set(f"process/{rank}", json.dumps([_machine(), process, _identity(process)]))

    def watch() -> None:
        written = None
        with suppress(RuntimeError):  # the process that holds the store may end first
            while not stop.wait(_INTERVAL_SECONDS) and dist.is_initialized() and dist.group.WORLD is world():
                if (counts := _started()) != written:
                    store.set(f"rank/{rank}", json.dumps(written := counts))
            store.set(f"rank/{rank}", "null")

    def finish() -> None:
        if os.getpid() == process:
            stop.set()
            thread.join(_INTERVAL_SECONDS)

    thread = threading.Thread(target=watch, name="autopatch whereabouts", daemon=True)
    thread.start()
    atexit.register(finish)


def is_elsewhere(store: Any, rank: int) -> bool:
    if store.check([f"process/{rank}"]):  # one that was killed has not said so
        machine, process, identity = json.loads(store.get(f"process/{rank}"))
        if machine and machine == _machine() and identity != _identity(process):
            return True
    if not store.check([f"rank/{rank}"]):
        return False
    theirs = json.loads(store.get(f"rank/{rank}"))
    return theirs is None or any(theirs.get(name, 0) > count for name, count in _started().items())
