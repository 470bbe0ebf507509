"""Makes ``torch.accelerator`` and the facts about torch's build tell the script what ``torch.cuda`` tells it."""

from __future__ import annotations

import sys
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.arguments import editing
from autopatch.patches.torch import call_sites, callers, properties, runtime
from autopatch.patches.torch.cpu import sides
from autopatch.patches.torch.names import map_keeping_type

# The script is told of releases that have every feature which scripts test for, and that torch's wheels have used.
CUDA_VERSION, CUDNN_VERSION = "12.8", 91002
_NAME_IN_CUDA = {
    "current_device_index": "current_device", "current_device_idx": "current_device",
    "set_device_index": "set_device", "set_device_idx": "set_device", "get_memory_info": "mem_get_info",
}  # fmt: skip


def on_cpu(original: Function) -> Function:
    """Sends the script's call of a ``torch.accelerator`` function to what serves ``torch.cuda`` on the CPU."""
    name = original.__name__
    if name == "device_count":  # in a CUDA build of torch 2.7, the original starts the driver
        original = wraps(original)(lambda: 0)
    return runtime.for_script(original, runtime.counterpart_of(_NAME_IN_CUDA.get(name, name)))


def current_accelerator(original: Function) -> Function:
    return runtime.for_script(original, lambda check_available=False: torch.device("cuda"))


def switch_device(original: Function) -> Function:
    """Wraps ``__enter__`` or ``__exit__`` of ``device_index``, to set the CPU's current index and to restore it."""
    backend = runtime.backend()

    def enter(self: Any) -> None:
        self.prev_idx = backend.current_device()
        backend.set_device(self.idx)

    def leave(self: Any, *error: object) -> None:
        backend.set_device(self.prev_idx)

    return runtime.for_script(original, enter if original.__name__ == "__enter__" else leave)


def device_argument(original: Function) -> Function:
    return editing(original, device=partial(map_keeping_type, target=context.device()))


def device_module(original: Function) -> Function:
    """Makes ``torch.get_device_module`` give the script ``torch.cuda``, as ``torch.cpu`` has few of its functions."""

    def find(device: Any = None) -> Any:
        is_cpu = str(device).partition(":")[0] in ("cpu", "cuda")
        return torch.cuda if device is None or (is_cpu and sides.stands_for_cuda(device)) else original(device)

    return runtime.for_script(original, find)


def built_with(original: Function) -> Function:
    return runtime.for_script(original, lambda: True)


def not_ruled_out(original: Function) -> Function:
    return runtime.for_script(original, lambda: False)


def architectures(original: Function) -> Function:
    return runtime.for_script(original, lambda: ["sm_{}{}".format(*properties.CAPABILITY)])


def cudnn_version(original: Function) -> Function:
    return runtime.for_script(original, lambda: original() or CUDNN_VERSION)


def cuda_version(module: ModuleType) -> None:
    """Makes ``torch.version.cuda`` a release for the script, which parses it. Libraries still read None."""
    if module.cuda is not None:
        context.skip("this build of torch has a CUDA version of its own")
    audience = callers.Audience()

    class Version(ModuleType):
        @property
        def cuda(self) -> Any:
            frame = sys._getframe(1)
            is_script = audience.includes(frame.f_code, frame.f_globals) and call_sites.is_own_read(frame)
            return vars(self)["cuda"] or (CUDA_VERSION if is_script else None)

        @cuda.setter
        def cuda(self, value: Any) -> None:
            vars(self)["cuda"] = value

    context.assign(module, "__class__", Version)
