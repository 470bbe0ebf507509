"""Maps the device arguments of torch's constructors, factories and transfers."""

from __future__ import annotations

from functools import partial, wraps
from numbers import Integral
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.arguments import editing
from autopatch.patches.torch import callers
from autopatch.patches.torch.cpu import sides, transfers
from autopatch.patches.torch.cpu.sides import Side
from autopatch.patches.torch.names import WAS_CUDA, map_device, map_keeping_type

# torch itself builds CUDA devices as keys and for comparisons, and those must stay what they are.
# Only these of its modules build them from the user's arguments.
_PASS_ON_USER_DEVICE = (
    "torch.utils._device", "torch.storage", "torch.serialization", "torch._weights_only_unpickler",
    "torch.jit._serialization", "torch.distributed.fsdp._init_utils", "torch._dynamo.variables.torch",
)  # fmt: skip


def device_constructor(original: Function) -> Function:
    """Wraps ``torch.device.__new__`` so that ``torch.device("cuda")`` is the chosen device."""
    target, called_by_script = context.device(), callers.script_test()

    def mapped(cls: type, name: Any, index: int | None) -> Any:
        device = original(cls, map_device(name, target))
        if target != "cpu":
            return device
        sides.script.has_used_cuda |= called_by_script()  # libraries build CUDA devices as they are imported
        return sides.mark_device(device, Side.DEVICE, index)

    def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if len(given) == 1 and isinstance(given[0], Integral):
            return mapped(cls, given[0], int(given[0]))
        device = original(cls, *args, **kwargs)  # torch parses the arguments, and refuses bad ones
        if device.type == target == "cpu" and len(given) == 1 and (side := sides.of_device(given[0])):
            is_known = side is Side.DEVICE or called_by_script()
            return sides.mark_device(device, side, sides.index_of(given[0])) if is_known else device
        if given[0] is WAS_CUDA:  # torch.device(device.type, rank)
            return mapped(cls, WAS_CUDA, device.index)
        if device.type != "cuda":
            return device
        module = callers.calling_module()
        if callers.is_torch(module) and module not in _PASS_ON_USER_DEVICE:
            return device
        return mapped(cls, device, device.index)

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

    return transfers.factory(create) if target == "cpu" else create


def device_first(original: Function) -> Function:
    """Maps the device that is the first argument after ``self`` or ``cls``, as in ``x.to(device)``."""
    target = context.device()

    @wraps(original)
    def mapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            return original(self, map_device(args[0], target), *args[1:], **kwargs)
        if "device" in kwargs:
            kwargs["device"] = map_device(kwargs["device"], target)
        return original(self, **kwargs)

    return mapped


def tensor_to(original: Function) -> Function:
    return transfers.tensor_to(original) if context.device() == "cpu" else device_first(original)


def module_to(original: Function) -> Function:
    return transfers.module_to(device_first(original)) if context.device() == "cpu" else device_first(original)


def constructor(original: Function) -> Function:
    """Wraps the ``__new__`` of a class that takes a device first, such as ``torch.Generator`` or ``torch.Stream``."""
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
    """Maps the arguments named ``device``, ``device_type`` and ``pin_memory_device``."""
    edit = partial(map_keeping_type, target=context.device())
    return editing(original, device=edit, device_type=edit, pin_memory_device=edit)


def cuda_method(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        device = map_device("cuda" if device is None or target == "cpu" else device, target)
        return self.to(device, non_blocking=non_blocking, **kwargs)

    return cuda


def default_tensor_type(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def set_default_tensor_type(kind: Any, /) -> None:
        name = kind if isinstance(kind, str) else f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"
        is_cuda = name.startswith(("torch.cuda.", "torch.npu.", "torch_npu."))
        if target == "cpu":  # there torch.cuda.FloatTensor is torch.FloatTensor, so a class may be either
            is_cuda |= not isinstance(kind, str)
        elif is_cuda or sides.script.has_cuda_as_default:  # an NPU's tensor type cannot be the default
            torch.set_default_device(target if is_cuda else None)
        context.assign(sides.script, "has_cuda_as_default", is_cuda)
        original(f"torch.{name.rpartition('.')[2]}" if is_cuda else kind)

    return set_default_tensor_type


def pin_memory(self: torch.Tensor, device: Any = None) -> torch.Tensor:
    if torch.compiler.is_compiling():
        return self.clone()
    return self if sides.of(self) is Side.PINNED else sides.mark(self.clone(), Side.PINNED)


def pinned_for_the_npu(original: Function) -> Function:
    """Wraps ``pin_memory`` or ``is_pinned`` to drop a CUDA device argument: memory is pinned for the NPU anyway."""

    @wraps(original)
    def pin(self: Any, device: Any = None) -> Any:
        return original(self) if device is None or map_device(device, "npu") is not device else original(self, device)

    return pin


def unpinned_loader(original: Function) -> Function:
    return editing(original, pin_memory=lambda _: False, pin_memory_device=lambda _: "")


def not_capturable(original: Function) -> Function:
    """Turns off an optimizer's ``capturable``, which is for CUDA graphs and which the CPU refuses."""

    @wraps(original)
    def update(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        for group in self.param_groups:
            if group.get("capturable"):
                group["capturable"] = False
        return result

    return update
