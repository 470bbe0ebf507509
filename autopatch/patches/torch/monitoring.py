"""Answers the readings that ``torch.cuda`` takes from NVIDIA's management library."""

from __future__ import annotations

import os
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import runtime


def memory_used(original: Function) -> Function:
    def used(device: Any = None) -> int:
        free, total = torch.cuda.mem_get_info(device)
        return total - free

    return runtime.for_script(original, used)


def processes(original: Function) -> Function:
    def this_process(device: Any = None) -> str:
        index = device if isinstance(device, int) else torch.cuda.current_device()
        return f"GPU:{index}\nprocess {os.getpid()} uses {torch.cuda.memory_reserved(device) / 2**20:.3f} MB GPU memory"

    return runtime.for_script(original, this_process)


def no_sensor(original: Function) -> Function:
    """Makes a reading that the device does not give 0, with a warning, since a logger should not stop a run."""
    target = context.device()

    def read(device: Any = None) -> int:
        context.warn(f"torch.cuda.{original.__name__} has no reading on {target}, so it returns 0.")
        return 0

    return runtime.for_script(original, read)
