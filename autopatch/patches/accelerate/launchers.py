"""Translates the environment variables of msrun, MPI and Slurm into those that torchrun would have set."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

_DEFAULT_PORT = 29500


class _Launcher(NamedTuple):
    """The names of one launcher's environment variables."""

    local_rank: str
    rank: str
    size: str
    local_size: str = ""


# Innermost first: msrun and mpirun are often started by Slurm, and inherit its variables.
_LAUNCHERS = (
    _Launcher("DEVICE_ID", "MS_NODE_ID", "MS_WORKER_NUM"),
    _Launcher(
        "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    _Launcher("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    # Only srun sets the size of a step. SLURM_NTASKS is set for a batch script too, which is one process.
    _Launcher("SLURM_LOCALID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def missing_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns those of torchrun's variables that the environment lacks. A job of one process gets none."""

    def has(name: str) -> bool:
        return environment.get(name, "").isdecimal()

    launcher = next((each for each in _LAUNCHERS if has(each.local_rank) and has(each.size)), None)
    if launcher is None or has("LOCAL_RANK") or environment.get("MS_ROLE") == "MS_SCHED":
        return {}
    if int(environment[launcher.size]) < 2:
        return {}
    names = zip(("LOCAL_RANK", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"), launcher, strict=True)
    found = {ours: environment[theirs] for ours, theirs in names if has(theirs)}
    if launcher is _LAUNCHERS[-1] and environment.get("SLURM_STEP_NUM_NODES") == "1":
        found["LOCAL_WORLD_SIZE"] = found["WORLD_SIZE"]
    found |= _rendezvous_address(environment, is_one_node=found.get("LOCAL_WORLD_SIZE") == found["WORLD_SIZE"])
    return {name: value for name, value in found.items() if name == "LOCAL_RANK" or not environment.get(name)}


def _rendezvous_address(environment: Mapping[str, str], is_one_node: bool) -> dict[str, str]:
    """Returns ``MASTER_PORT``, and ``MASTER_ADDR`` if the environment tells it."""
    if environment.get("MS_SCHED_HOST") and environment.get("MS_SCHED_PORT", "").isdecimal():
        # The scheduler's own port is taken.
        return {"MASTER_ADDR": environment["MS_SCHED_HOST"], "MASTER_PORT": str(int(environment["MS_SCHED_PORT"]) + 1)}
    # Two jobs may share a node, so the port depends on the job and the step.
    job, step = (environment.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    offset = (int(job) * 16 + (int(step) if step.isdecimal() else 0)) % 3000 if job.isdecimal() else 0
    address = "127.0.0.1" if is_one_node else _first_host(environment.get("SLURM_STEP_NODELIST", ""))
    return {"MASTER_PORT": str(_DEFAULT_PORT + offset), **({"MASTER_ADDR": address} if address else {})}


def _first_host(hosts: str) -> str:
    """Returns the first host of a Slurm node list: ``rack1n07`` for ``rack[1-2]n[07,09],spare``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
