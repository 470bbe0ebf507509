"""Checks that the world size is a multiple of the context-parallel size."""

from __future__ import annotations

import os
import shlex
import sys

from autopatch.base.errors import UsageError


def check(size: int, world_size: int | None, arguments: list[str] | None = None) -> None:
    """Raises unless ``size`` divides the world size, and suggests a torchrun command that would work.

    ``arguments`` are what follows ``-m autopatch``, if the script was started that way.
    """
    if size == 1 or (world_size and world_size % size == 0):
        return
    words = shlex.join(["--cp", str(size), *sys.orig_argv[1:]] if arguments is None else arguments)
    if not world_size:
        raise UsageError(
            f"--cp {size} needs {size} ranks, and no launcher started this process. Run:\n"
            f"  torchrun --nproc-per-node {size} -m autopatch {words}"
        )
    here = os.environ.get("LOCAL_WORLD_SIZE", "")
    nodes = max(1, world_size // int(here)) if here.isdecimal() and int(here) else 1
    each = next(count for count in range(world_size // nodes, world_size + size + 1) if count * nodes % size == 0)
    sizes = ", ".join(str(divisor) for divisor in range(1, world_size + 1) if world_size % divisor == 0)
    raise UsageError(
        f"--cp {size} does not divide the world size, {world_size}. Choose a size that does ({sizes}), or run:\n"
        f"  torchrun {f'--nnodes {nodes} ' * (nodes > 1)}--nproc-per-node {each} -m autopatch {words}"
    )
