"""Maps the devices of storages, and so of checkpoints."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.arguments import editing
from autopatch.patches.torch import callers
from autopatch.patches.torch.names import map_device

_PLAIN_FORMATS = (0, 2)  # NCHW and ND, in which memory is laid out as on any device


def restore_location(original: Function) -> Function:
    target = context.device()

    def edit(location: Any) -> Any:
        # accelerate calls the CPU "cpu:0" when distributed, which torch.load does not know.
        return "cpu" if isinstance(location, str) and location.startswith("cpu:") else map_device(location, target)

    return editing(original, location=edit)


def saved_on_cuda(original: Function) -> Function:
    """Lets a ``map_location`` dict or function that expects "cuda:0" also match what was saved on "npu:0"."""
    audience = callers.Audience()

    def edit(map_location: Any) -> Any:
        if isinstance(map_location, dict):
            return {**{map_device(saved, "npu"): to for saved, to in map_location.items()}, **map_location}
        function = map_location.func if isinstance(map_location, partial) else map_location
        if callable(function) and audience.includes(
            getattr(function, "__code__", None), getattr(function, "__globals__", {})
        ):
            return lambda storage, location: map_location(storage, location.replace("npu", "cuda"))
        return map_location

    return editing(original, map_location=edit)


def move(original: Function) -> Function:
    """Maps the device in the function behind ``storage.cuda()`` and ``storage.to()``."""
    target = context.device()

    @wraps(original)
    def to(self: Any, device: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, torch.device(map_device(device, target)), *args, **kwargs)

    return to


def constructor(original: Function) -> Function:
    target = context.device()

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = map_device(kwargs["device"], target)
        return original(cls, *args, **kwargs)

    return __new__


def pickled_as_torch_does(original: Function) -> Function:
    """Pickles a plain NPU tensor in torch's own format, since that of older torch_npu ignores ``map_location``."""

    @wraps(original)
    def __reduce_ex__(self: Any, proto: int) -> Any:
        import torch_npu

        is_plain = type(self) is torch.Tensor and self.device.type == "npu" and self.layout is torch.strided
        if is_plain and not vars(self) and int(torch_npu.get_npu_format(self)) in _PLAIN_FORMATS:
            return self._reduce_ex_internal(proto)
        return original(self, proto)

    return __reduce_ex__
