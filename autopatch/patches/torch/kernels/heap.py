"""Tunes how a process on the CPU gets memory from the system and gives it back. No value changes.

torch has no caching allocator for the CPU: it asks glibc for aligned blocks. glibc pads each such request, so the hole
that a freed tensor leaves is too small for the next tensor of the same size, and the holes stay resident.
"""

from __future__ import annotations

import ctypes
import os
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch.cpu.memory import memory_allocated as resident_bytes

_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"  # torch's own switch
_HUGE_PAGE_MODES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_LARGE_OUTPUT = 2**20  # bytes. Smaller layers leave small holes, and would notice the cost of looking.
_LEAST_SLACK = 64 * 2**20
_limit = 0  # the resident size at which the holes are next given back


def use_huge_pages(torch: ModuleType) -> None:
    """Makes torch ask for huge pages for tensors of 2 MiB or more."""
    if _HUGE_PAGES in os.environ:
        context.skip(f"{_HUGE_PAGES} is set")
    if not _HUGE_PAGE_MODES.exists() or "[madvise]" not in _HUGE_PAGE_MODES.read_text():
        context.skip("the system does not give huge pages on request")
    os.environ[_HUGE_PAGES] = "1"
    torch.empty(1, device="cpu")  # torch reads the variable once, at its first allocation
    del os.environ[_HUGE_PAGES]


def trimming(original: Function) -> Function:
    """Wraps a layer's function to look at the process's size after each large call, in forward and in backward."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is None:  # not glibc
        return original

    def trim(*_gradients: Any) -> None:
        # A hole that is given back must be faulted in again, so that is done only where it would raise the peak.
        global _limit
        if not torch.compiler.is_compiling() and resident_bytes() > _limit:
            malloc_trim(ctypes.c_size_t(0))
            live = resident_bytes()
            _limit = max(_limit, live + max(_LEAST_SLACK, live // 32))

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if not torch.compiler.is_compiling() and type(output) is Tensor:
            with torch._C.DisableTorchFunction():  # or a function mode would see us look
                if output.layout is torch.strided and output.nbytes >= _LARGE_OUTPUT:
                    trim()
                    if output.grad_fn is not None:
                        output.grad_fn.register_hook(trim)
        return output

    return call
