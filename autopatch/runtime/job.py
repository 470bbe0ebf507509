"""Decides which process of a job writes the report and the closing warnings: the one that trained, not its launcher.

Any program can be a launcher, so none is recognised by name. Each process adds a record of how much it has run to a
file that the job shares, and one that finds a better record there keeps quiet.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Literal, NamedTuple

from autopatch._gate import GATE
from autopatch.base import outcomes, process
from autopatch.table.table import Table

# Holds the shared file's path and inode, and then the pid of each Python process that has led to this one.
VARIABLE = "_AUTOPATCH_JOB"

# A "helper" has run a model without gradients for its parent, so it cannot tell which options had an effect.
Role = Literal["trainer", "helper", "bystander"]


class _Work(NamedTuple):
    autograd_nodes: int = 0
    layer_calls: int = 0


class _Record(NamedTuple):
    ancestors: list[int]
    report: str | None
    rank: int | None
    work: _Work


_work_before_fork = _Work()


def join(table: Table, *, survives_exec: bool = False) -> None:
    """Joins the job of the process that started this one, or else begins a job."""
    options = table.options
    if not (options.report or options.check or options.enable or options.rules or table.cp > 1):
        return  # there will be no report and no closing warning
    if _shared_file() is None:
        with suppress(OSError):
            # The file has no name, so nothing is left of it however the job ends. Others reach it through /proc.
            name = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"autopatch-{os.urandom(8).hex()}")
            descriptor = os.open(name, os.O_CREAT | os.O_EXCL | os.O_RDONLY, 0o600)
            os.remove(name)
            os.set_inheritable(descriptor, survives_exec)
            os.environ[VARIABLE] = f"/proc/{os.getpid()}/fd/{descriptor} {os.fstat(descriptor).st_ino}"
    if VARIABLE in os.environ and os.getpid() not in _lineage():
        os.environ[VARIABLE] += f" {os.getpid()}"
    _finish_with_multiprocessing()


def record(report: str | None) -> None:
    """Tells the job what this process has run so far. ``report`` is the value of its ``--report``."""
    import json

    ancestors = [pid for pid in _lineage() if pid != os.getpid()]
    if path := _shared_file():
        with suppress(OSError), open(path, "a", encoding="ascii") as file:
            file.write(json.dumps(_Record(ancestors, report, process.rank_in_job(), _work())) + "\n")


def role(report: str | None) -> Role:
    """Returns the part that this process, which is about to exit, has played in its job."""
    work, rank = _work(), process.rank_in_job()
    if process.has_joined_a_group():
        return "trainer"
    is_worker = process.is_worker() or _is_child_without_a_rank()
    if process.is_launcher() or (is_worker and (not any(work) or _is_daemon())):
        return "bystander"
    for other in _records():
        if os.getpid() in other.ancestors:
            is_outdone = other.work > work or (other.work == work and rank is None and other.rank is not None)
        else:  # this is an export or an evaluation after the training, unless the user has made it a run of its own
            has_the_file = other.report == report and (other.rank or 0) == (rank or 0) and not process.is_main()
            is_outdone = has_the_file and other.work.autograd_nodes > work.autograd_nodes == 0
        if is_outdone:
            return "bystander"
    return "helper" if is_worker and not work.autograd_nodes else "trainer"


def has_trained() -> bool:
    return _work().autograd_nodes > 0


def _work() -> _Work:
    # torch numbers the nodes of its autograd graphs, which shows a training loop without a hook in it.
    next_number = getattr(sys.modules.get("torch._C._autograd"), "_get_sequence_nr", int)
    calls = sum(entry["fused"] + sum(entry["stock"].values()) for entry in outcomes.layers())
    return _Work(
        max(next_number() - _work_before_fork.autograd_nodes, 0), max(calls - _work_before_fork.layer_calls, 0)
    )


def _shared_file() -> str | None:
    """Returns the shared file's path, or None if the process that holds it has ended or is on another machine."""
    with suppress(OSError, ValueError):
        path, inode, *_ = os.environ.get(VARIABLE, "").split()
        if os.stat(path).st_ino == int(inode) and "/autopatch-" in os.readlink(path):
            return path
    return None


def _lineage() -> list[int]:
    return [int(pid) for pid in os.environ.get(VARIABLE, "").split()[2:]]


def _records() -> list[_Record]:
    import json

    if path := _shared_file():
        with suppress(OSError, ValueError), open(path, encoding="ascii") as file:
            rows = [json.loads(line) for line in file if line.endswith("\n")]
            return [_Record(ancestors, report, rank, _Work(*work)) for ancestors, report, rank, work in rows]
    return []


def _is_daemon() -> bool:
    """Says whether this is a daemonic child, as the workers of a DataLoader or a pool are, which may run a model."""
    module = sys.modules.get("multiprocessing.process")
    return module is not None and bool(module.current_process().daemon)


def _is_child_without_a_rank() -> bool:
    module = sys.modules.get("multiprocessing.process")
    return module is not None and module.parent_process() is not None and process.rank() is None


def _finish_with_multiprocessing() -> None:
    """Makes a forked child of ``multiprocessing`` finish the run as it ends, since it skips ``atexit``."""
    if (util := sys.modules.get("multiprocessing.util")) is None:
        return

    def at_end(_: object = None) -> None:
        util.Finalize(None, GATE.finish, exitpriority=-sys.maxsize)

    util.register_after_fork(GATE, at_end)  # a child drops its parent's finalizers, and then calls this
    if sys.modules["multiprocessing.process"].parent_process() is not None:
        at_end()


def _after_fork() -> None:
    global _work_before_fork
    if VARIABLE in os.environ:
        _work_before_fork = _Work()
        _work_before_fork = _work()
        os.environ[VARIABLE] += f" {os.getpid()}"
        _finish_with_multiprocessing()


os.register_at_fork(after_in_child=_after_fork)
