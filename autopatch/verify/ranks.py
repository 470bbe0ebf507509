"""Starts a script's ranks on this machine as torchrun would, reads the records that they write, and kills them."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from autopatch.verify.recorder import link
from autopatch.verify.results import Record, Result

_STOP_TIMEOUT = 10  # seconds that the other ranks get, once one has been stopped early
_PROGRESS_INTERVAL = 30  # seconds without a record before "still running" is printed


class Ranks:
    def __init__(self, job: link.Job, log_progress: Callable[[str], None]) -> None:
        self._job, self._log = job, log_progress
        self._folder = Path(job.folder)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._read: dict[Path, int] = {}
        self._stopped: dict[int, str] = {}  # by rank, with the reason
        self._result = Result()

    def run(self, command: list[str], variables: Mapping[str, str], count: int, timeout: float | None) -> Result:
        self._folder.mkdir()
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        place.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), GROUP_RANK="0")
        with ExitStack() as cleanup:
            for rank in map(str, range(count)):
                own = {**variables, **place, "RANK": rank, "LOCAL_RANK": rank, link.VARIABLE: json.dumps(self._job)}
                with open(self._folder / f"{rank}.log", "wb") as log:
                    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                    self._processes.append(subprocess.Popen(command, env=own, start_new_session=True, **streams))
                cleanup.callback(_kill, self._processes[-1])
            self._follow(timeout)
        return self._result

    def _follow(self, timeout: float | None) -> None:
        start = last_activity = time.monotonic()
        deadline: float | None = None
        while True:
            statuses = [process.poll() for process in self._processes]  # first, so that no record comes later
            for record in self._new_records():
                last_activity = time.monotonic()
                self._take(record)
            now = time.monotonic()
            if failed := [rank for rank, status in enumerate(statuses) if status]:
                return self._fail(failed[0], _ending(statuses[failed[0]] or 0))
            ranks = {*range(len(statuses)), *(rank for step in self._result.steps.values() for rank in step.ranks)}
            ended = {rank for rank, status in enumerate(statuses) if status is not None}
            if None not in statuses or ranks <= {*ended, *self._stopped}:
                return None
            # A rank that is about to save may be the only one, with the others waiting for it.
            deadline = deadline or (now + _STOP_TIMEOUT if any(self._stopped.values()) else None)
            if deadline and now > deadline:
                return None
            if timeout and now > start + timeout:
                return self._fail(min(set(range(len(statuses))) - {*self._stopped}, default=0), "hangs")
            if now > last_activity + _PROGRESS_INTERVAL:
                last_activity = now
                self._log(f"still running, after {now - start:.0f} s")
            time.sleep(0.05)

    def _new_records(self) -> Iterator[Record]:
        for path in sorted(self._folder.glob("*.records")):
            with open(path, "rb") as file:
                file.seek(self._read.get(path, 0))
                for line in file:
                    if line.endswith(b"\n"):
                        self._read[path] = self._read.get(path, 0) + len(line)
                        yield json.loads(line)

    def _take(self, record: Record) -> None:
        if record["kind"] == "stop":
            self._stopped[record["rank"]] = record["reason"]
        if record["kind"] == "step" and record["number"] not in self._result.steps:
            self._log(f"step {record['number']} of {self._job.steps}")
        self._result.add(record)

    def _fail(self, rank: int, how: str) -> None:
        lines = (self._folder / f"{rank}.log").read_bytes()[-8000:].decode(errors="replace").strip().splitlines()
        self._result.failure = how + f" on rank {rank}" * (len(self._processes) > 1)
        self._result.log_tail = "\n".join(f"  | {line}" for line in lines[-15:])


def _ending(status: int) -> str:
    return f"is killed by {signal.Signals(-status).name}" if status < 0 else f"ends with status {status}"


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kills a rank and its workers with SIGKILL, since a SIGTERM handler might save a checkpoint."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
