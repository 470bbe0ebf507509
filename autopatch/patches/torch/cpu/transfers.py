"""Makes transfers between host and device copy on a CPU, as they do with a GPU, and marks where new tensors are."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.patches.torch import callers
from autopatch.patches.torch.cpu import generators, sides
from autopatch.patches.torch.cpu.sides import Side
from autopatch.patches.torch.names import map_device

_RANDOM_FACTORIES = ("rand", "randn", "randint", "randperm", "normal")
_INHERIT_DEVICE = ("as_tensor", "asarray", "from_dlpack", "new", "normal", "nested_tensor", "as_nested_tensor")
_is_compiling = torch.compiler.is_compiling


def factory(create: Function) -> Function:
    """Wraps a tensor factory to mark its result as host or device, and to draw from that side's random stream.

    ``create`` is the factory with its ``device`` argument already mapped.
    """
    name, called_by_script = create.__name__, callers.script_test()
    inherits_device = name in _INHERIT_DEVICE or name.endswith("_like") or name.startswith(("new_", "sparse_"))

    def side_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Side | None:
        if kwargs.get("pin_memory"):
            return Side.PINNED
        if args and type(args[0]) is torch.UntypedStorage and generators.streams.are_separate:
            # safetensors reads a file so, on the host, and then moves the tensor if it was given a device.
            return sides.of_device(kwargs.get("device")) or Side.UNMOVED
        if (device := kwargs.get("device")) is not None:
            if device is sides.HOST_TENSORS_DEVICE or device is sides.UNMOVED_TENSORS_DEVICE:
                return Side.UNMOVED if generators.streams.are_separate else None  # it draws from the host's stream
            side = sides.of_device(device)
        elif inherits_device and args and isinstance(args[0], Tensor):
            return sides.of(args[0]) if name.endswith("_like") and sides.of(args[0]) is not Side.PINNED else None
        elif sides.script.has_cuda_as_default or torch._C._len_torch_function_stack() or "out" in kwargs:
            return None  # a function mode may add a device, and then calls this factory again
        else:
            side = Side.HOST
        if side is Side.HOST and not called_by_script():
            return Side.UNMOVED if generators.streams.are_separate else None
        return side

    @wraps(create)
    def create_and_mark(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or (side := side_of(args, kwargs)) is None:
            return create(*args, **kwargs)
        if (
            side is not Side.DEVICE
            and generators.streams.are_separate
            and name.removesuffix("_like") in _RANDOM_FACTORIES
        ):
            with generators.on_the_host():
                return sides.mark(create(*args, **kwargs), side)
        result = create(*args, **kwargs)
        if name in ("as_tensor", "asarray", "from_dlpack") and args and not isinstance(args[0], list | tuple):
            if isinstance(args[0], Tensor):
                return sides.finish_transfer(args[0], result, side, True)
            # On the device it must not share NumPy's memory.
            result = result.clone() if side is Side.DEVICE and result is not args[0] else result
        return sides.mark(result, side)

    return create_and_mark


def _device_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args and type(args[0]) is not torch.dtype else kwargs.get("device")


def tensor_to(original: Function) -> Function:
    called_by_script = callers.script_test()

    @wraps(original)
    def to(self: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if (device := _device_in(args, kwargs)) is None:
            return sides.mark_copy(self, original(self, *args, **kwargs))
        if "device" in kwargs:
            result = original(self, *args, **{**kwargs, "device": map_device(device, "cpu")})
        else:
            result = original(self, map_device(device, "cpu"), *args[1:], **kwargs)
        if _is_compiling():
            return result
        side = sides.of_device(device)
        if side is None and result is self and sides.stays_whoever_asks(self):
            return result  # the commonest call, x.to(y.device), is spared a look at the stack
        by_script = side is not Side.DEVICE and called_by_script()
        return sides.finish_transfer(self, result, side if by_script or side is Side.DEVICE else None, by_script)

    return to


def tensor_cpu(original: Function) -> Function:
    called_by_script = callers.script_test()

    @wraps(original)
    def cpu(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        return (
            result
            if _is_compiling() or not called_by_script()
            else sides.finish_transfer(self, result, Side.HOST, True)
        )

    return cpu


def copy_or_cast(original: Function) -> Function:
    """Wraps ``clone`` or a cast such as ``float``, so that the result for a host tensor is a host tensor."""

    @wraps(original)
    def copy(self: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return sides.mark_copy(self, original(self, *args, **kwargs))

    return copy


def to_either_side(original: Function) -> Function:
    """Wraps ``type_as`` to copy a host tensor, since the other tensor may be on the device."""

    @wraps(original)
    def convert(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        return sides.mark(result.clone(), None) if result is self and sides.is_on_host(self) else result

    return convert


def module_to(move: Function) -> Function:
    """Wraps ``Module.to``, ``cuda`` or ``cpu`` to copy the weights when they move between host and device."""
    called_by_script = callers.script_test()

    @wraps(move)
    def to(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        side = {"cuda": Side.DEVICE, "cpu": Side.HOST}.get(move.__name__) or sides.of_device(_device_in(args, kwargs))
        # cuda() itself would also copy parameters that are views of a flat buffer, such as DeepSpeed's.
        result = self.to("cuda") if move.__name__ == "cuda" else move(self, *args, **kwargs)
        if side is Side.DEVICE or (side is Side.HOST and called_by_script()):
            sides.move_weights(self, side)
        return result

    return to
