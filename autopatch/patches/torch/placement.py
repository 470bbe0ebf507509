"""Maps the device arguments of torch's constructors, factories and transfers."""

from __future__ import annotations

from functools import partial, wraps
from numbers import Integral
from typing import Any

import torch

from autopatch.patches import context
from autopatch.patches.arguments import Function, editing
from autopatch.patches.torch import callers
from autopatch.patches.torch.names import map_device, map_keeping_type, map_tensor_type

# torch itself builds CUDA devices as keys and for comparisons, and those must stay what they are.
# These of its modules build them from what the user gave.
_ACT_FOR_THE_USER = (
    "torch.utils._device", "torch.storage", "torch.serialization", "torch._weights_only_unpickler",
    "torch.jit._serialization", "torch.distributed.fsdp._init_utils", "torch._dynamo.variables.torch",
)  # fmt: skip


def device_constructor(original: Function) -> Function:
    target = context.device()

    def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) == 1 and isinstance(index := (*args, *kwargs.values())[0], Integral):
            return original(cls, map_device(index, target))
        device = original(cls, *args, **kwargs)  # torch parses the arguments, and refuses bad ones
        if device.type != "cuda":
            return device
        module = callers.calling_module()
        if callers.is_torch(module) and module not in _ACT_FOR_THE_USER:
            return device
        return original(cls, map_device(device, target))

    return construct


def factory(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def create(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = map_device(kwargs["device"], target)
        if "pin_memory" in kwargs and target == "cpu":
            del kwargs["pin_memory"]
        return original(*args, **kwargs)

    return create


def device_first(original: Function) -> Function:
    """For ``x.to(device, ...)`` and ``Generator(device)``: the device follows ``self`` or ``cls``."""
    target = context.device()

    @wraps(original)
    def mapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            return original(self, map_device(args[0], target), *args[1:], **kwargs)
        if "device" in kwargs:
            kwargs["device"] = map_device(kwargs["device"], target)
        return original(self, **kwargs)

    return mapped


def constructor(original: Function) -> Function:
    construct, target = device_first(original), context.device()

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if issubclass(cls, torch.Stream) and len(args) + len(kwargs) == 3:
            return original(cls, *args, **kwargs)  # a stream's id, its device's index and its device's type
        # Given no device, a CUDA build makes a stream or an event on the GPU.
        if target == "cpu" and not args and kwargs.keys().isdisjoint(("device", "stream_id")):
            kwargs["device"] = target
        return construct(cls, *args, **kwargs)

    return __new__


def named_device(original: Function) -> Function:
    edit = partial(map_keeping_type, target=context.device())
    return editing(original, device=edit, device_type=edit, pin_memory_device=edit)


def cuda_method(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        device = target if device is None else map_device(device, target)
        return self.to(device, non_blocking=non_blocking, **kwargs)

    return cuda


def default_tensor_type(original: Function) -> Function:
    return editing(original, t=partial(map_tensor_type, target=context.device()))


def pin_memory(self: torch.Tensor, device: Any = None) -> torch.Tensor:
    return self.clone()  # pinning copies, and a script may count on that


def pinned_for_the_npu(original: Function) -> Function:
    """There is one accelerator to pin for, so the name of a CUDA device is left out."""

    @wraps(original)
    def pin(self: Any, device: Any = None) -> Any:
        return original(self) if device is None or map_device(device, "npu") is not device else original(self, device)

    return pin


def unpinned_loader(original: Function) -> Function:
    return editing(original, pin_memory=lambda _: False, pin_memory_device=lambda _: "")


def not_capturable(original: Function) -> Function:
    @wraps(original)
    def update(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        for group in self.param_groups:
            if group.get("capturable"):
                group["capturable"] = False
        return result

    return update
