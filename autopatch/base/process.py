"""Works out this process's role in a job (launcher, rank or worker), and prints messages to stderr."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from autopatch._gate import MAIN_VARIABLE

OWNER_VARIABLE = "_AUTOPATCH_OWNER"  # names the first process of this rank to import a patched package
ANNOUNCED_VARIABLE = "_AUTOPATCH_ANNOUNCED"

_RANK_VARIABLES = ("RANK", "MS_NODE_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_SIZE_VARIABLES = ("WORLD_SIZE", "MS_WORKER_NUM", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")
_LAUNCHERS = {
    "torchrun", "torch.distributed.run", "torch.distributed.launch",
    "accelerate", "accelerate-launch", "accelerate.commands.launch", "deepspeed", "msrun",
}  # fmt: skip

_group: tuple[int, int] | None = None  # the pid that has joined a process group, and its rank there


def rank() -> int | None:
    """Returns the rank from the launcher's variables, or None without a launcher."""
    return _first_number(_RANK_VARIABLES)


def rank_in_job() -> int | None:
    """Returns the rank in the process group that this process or its fork's parent has joined, or else ``rank()``."""
    return rank() if _group is None else _group[1]


def join_group(group_rank: int) -> None:
    """Notes that this process is a rank of a process group, and so no launcher's or other rank's worker."""
    global _group
    _group = os.getpid(), group_rank
    os.environ.pop(OWNER_VARIABLE, None)
    mark_as_training_process()


def has_joined_a_group() -> bool:
    return _group is not None and _group[0] == os.getpid()


def world_size() -> int | None:
    """Returns the world size from the launcher's variables, or None without a launcher."""
    return None if rank() is None else _first_number(_SIZE_VARIABLES)


def _first_number(variables: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def is_launcher(command: list[str] | None = None) -> bool:
    """Says whether ``command``, or else this process, is a launcher such as torchrun, which only starts ranks."""
    if os.environ.get("MS_ROLE") == "MS_SCHED":  # msrun's scheduler runs the script as well
        return True
    program = next((word for word in (command or sys.orig_argv)[1:] if not word.startswith("-")), "")
    return os.path.basename(program) in _LAUNCHERS


def is_main() -> bool:
    """Says whether this is the process that the ``autopatch`` command started."""
    return os.environ.get(MAIN_VARIABLE) == str(os.getpid())


def is_worker() -> bool:
    """Says whether this is a child of a rank's training process, such as a DataLoader worker."""
    pid, _, owner_key = os.environ.get(OWNER_VARIABLE, "").partition(" ")
    return bool(pid) and pid != str(os.getpid()) and owner_key == _rank_key()


def mark_as_training_process() -> None:
    """Marks this process as its rank's training process, so that its children can tell that they are workers."""
    if not is_launcher() and not is_worker():
        os.environ[OWNER_VARIABLE] = f"{os.getpid()} {_rank_key()}"


def _rank_key() -> str:
    return f"{rank()}/{os.environ.get('LOCAL_RANK')}"


def is_first_to_say(message: str) -> bool:
    """Says whether no other rank on this node has printed a message yet.

    The ranks agree through a file in torchrun's log folder. Under another launcher this is always true.
    """
    import hashlib

    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    if error_file.endswith("error.json"):  # in attempt_N/LOCAL_RANK/, or else it is /dev/null
        rank_folder = os.path.dirname(error_file)
        digest = hashlib.sha256(ascii(message).encode()).hexdigest()[:16]
        try:
            open(os.path.join(os.path.dirname(rank_folder), f".autopatch-said-{digest}"), "x").close()
        except OSError as error:
            return not isinstance(error, FileExistsError)
    return True


def say(message: str) -> None:
    """Writes one message to stderr. A closed or missing stream must not end the script."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"autopatch: {message}\n")
        sys.stderr.flush()
