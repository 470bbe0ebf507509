"""Gives torchrun the number of devices, and gives a script's child processes an nvidia-smi."""

from __future__ import annotations

import atexit
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import callers, runtime
from autopatch.patches.torch.accelerator import CUDA_VERSION
from autopatch.patches.torch.counting import nvidia_smi
from autopatch.patches.torch.cpu import cpu_runtime

_PROGRAM = "nvidia-smi"


def local_world_size(original: Function) -> Function:
    backend = runtime.backend()

    @wraps(original)
    def determine(nproc_per_node: str) -> Any:
        return original(str(backend.device_count()) if nproc_per_node in ("gpu", "auto") else nproc_per_node)

    return determine


@cache
def _folder_of_program(pid: int) -> str:
    """Writes an executable named nvidia-smi into a folder of its own, and returns that folder."""
    folder = tempfile.mkdtemp(prefix="autopatch-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:  # and not in a fork of this process
            shutil.rmtree(folder, ignore_errors=True)

    program = Path(folder, _PROGRAM)
    program.write_text(f'#!/bin/sh\nAUTOPATCH=0 exec {shlex.join([sys.executable, nvidia_smi.__file__])} "$@"\n')
    program.chmod(0o700)
    return folder


def _variables(command: Any, path: str, audience: callers.Audience) -> dict[str, str]:
    """Returns the variables with which the script's command finds our nvidia-smi, or none if it has no need to."""
    if _PROGRAM not in str(command):
        return {}
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("autopatch", "subprocess", "os"):
        frame = frame.f_back
    if not audience.includes(frame.f_code, frame.f_globals):
        return {}
    facts: dict[str, Any] = {"cuda_version": CUDA_VERSION}
    if context.device() == "cpu":
        cpu = [cpu_runtime.get_device_name(), *cpu_runtime.mem_get_info(), cpu_runtime.utilization()]
        facts["devices"] = [cpu] * cpu_runtime.device_count()
    return {"PATH": _folder_of_program(os.getpid()) + os.pathsep + path, nvidia_smi.FACTS: json.dumps(facts)}


def serve_nvidia_smi(_torch: ModuleType) -> None:
    """Puts our nvidia-smi on the path of each command of the script's that names it. Libraries do not find it."""
    audience, start, system = callers.Audience(), subprocess.Popen.__init__, os.system

    @wraps(start)
    def __init__(self: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        environment = os.environ if kwargs.get("env") is None else kwargs["env"]
        if added := _variables(args, environment.get("PATH", os.defpath), audience):
            kwargs["env"] = {**environment, **added}
        start(self, args, *more, **kwargs)

    @wraps(system)
    def run(command: Any) -> int:
        added = _variables(command, os.environ.get("PATH", os.defpath), audience)
        exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in added.items())
        return system(exports + os.fsdecode(command) if added else command)

    context.assign(subprocess.Popen, "__init__", __init__)
    context.assign(os, "system", run)
