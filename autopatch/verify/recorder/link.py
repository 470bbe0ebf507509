"""Connects a rank to the verify command: the job comes in an environment variable, and records go out in a file."""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import autopatch
from autopatch.base import process

VARIABLE = "_AUTOPATCH_VERIFY"
_kinds_sent: set[str] = set()


class Job(NamedTuple):
    folder: str  # of this run
    steps: int
    noise: float  # the relative size of the noise that is put on the weights
    began_at: float  # when the verify command started, by the file system's clock
    parent: int  # the pid of the verify command


@cache
def job() -> Job:
    return Job(*json.loads(os.environ[VARIABLE]))


def send(kind: str, **fields: Any) -> None:
    _kinds_sent.add(kind)
    with open(os.path.join(job().folder, f"{os.getpid()}.records"), "a", encoding="utf-8") as file:
        file.write(json.dumps({"kind": kind, "rank": rank(), **fields}) + "\n")


def has_sent(kind: str) -> bool:
    return kind in _kinds_sent


def rank() -> int:
    """Returns this process's rank. torch.distributed is asked first, since a script may spawn ranks of its own."""
    dist: Any = sys.modules.get("torch.distributed")
    return int(dist.get_rank()) if hasattr(dist, "get_rank") and dist.is_initialized() else process.rank() or 0


def send_rules() -> None:
    status = autopatch.status()
    ran = [rule["id"] for rule in status["rules"] if rule["status"] == "applied" and rule["calls"] != 0]
    send("rules", ran=ran, splits=[entry for entry in status["layers"] if entry["rule"].startswith("context-parallel")])


def stop(reason: str = "") -> NoReturn:
    """Reports the stop, and waits to be killed. Exiting could run handlers that save, and break others' collectives."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    send_rules()
    send("stop", reason=reason)
    with suppress(OSError):
        while True:
            os.kill(job().parent, 0)
            time.sleep(0.5)
    os._exit(1)
