"""Answers queries such as ``torch.cuda.is_available()``: the script is told that it has CUDA, and libraries are not."""

from __future__ import annotations

import os
from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Device, Function
from autopatch.patches import context
from autopatch.patches.torch import callers, properties, runtime
from autopatch.patches.torch.cpu import sides
from autopatch.patches.torch.names import map_tensor_type, tensor_type_prefix


def true_for_script(original: Function) -> Function:
    # Never the original: with --device cpu beside a GPU, it would send libraries to that GPU.
    called_by_script = callers.script_test()

    @wraps(original)
    def answer() -> bool:
        return called_by_script()

    return answer


def device_count(original: Function) -> Function:
    called_by_script, backend = callers.script_test(), runtime.backend()

    @wraps(original)
    def count() -> int:
        return int(backend.device_count()) if called_by_script() else 0

    return count


def hardware(original: Function) -> Function:
    """Wraps ``get_device_name``, ``get_device_properties`` or ``get_device_capability`` to describe the device."""
    called_by_script, query_device, name = callers.script_test(), runtime.forward(original), original.__name__

    @wraps(original)
    def describe(*args: Any, **kwargs: Any) -> Any:
        if not called_by_script():
            return original(*args, **kwargs)
        if name == "get_device_capability":
            return _capability()
        answer = query_device(*args, **kwargs)
        return properties.complete(answer, _capability()) if name == "get_device_properties" else answer

    return describe


def _capability() -> tuple[int, int]:
    """Returns the compute capability to report: 8.0, unless ``TORCH_NPU_DEVICE_CAPABILITY`` sets one on an NPU."""
    is_given = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY") and context.device() == "npu"
    return (is_given and torch.npu.get_device_capability()) or properties.CAPABILITY  # type: ignore[attr-defined]


def _is_on(target: Device, tensor: torch.Tensor) -> bool:
    """Says whether the tensor would be on the GPU if the script ran on CUDA."""
    return bool(tensor.device.type == target) and not (target == "cpu" and sides.is_on_host(tensor))


def is_cuda(original: Function) -> Function:
    called_by_script, target = callers.script_test(), context.device()

    def getter(self: torch.Tensor) -> bool:
        return _is_on(target, self) if called_by_script() else bool(original(self))

    return getter


def tensor_type(original: Function) -> Function:
    """Wraps ``Tensor.type`` to take and return names such as "torch.cuda.FloatTensor"."""
    called_by_script, target = callers.script_test(), context.device()
    prefix = tensor_type_prefix(target)

    @wraps(original)
    def type_(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is not None:
            result = original(self, map_tensor_type(dtype, target), *args, **kwargs)
            may_move = result is self and not isinstance(dtype, torch.dtype) and sides.is_on_host(self)
            return sides.mark(result.clone(), None) if may_move else result
        name = original(self, None, *args, **kwargs)
        on_device = _is_on(target, self) and not name.startswith("torch.cuda.")
        return name.replace(prefix, "torch.cuda.", 1) if on_device and called_by_script() else name

    return type_


def device_index(original: Function) -> Function:
    called_by_script, backend = callers.script_test(), runtime.backend()

    @wraps(original)
    def get_device(self: torch.Tensor) -> Any:
        return backend.current_device() if _is_on("cpu", self) and called_by_script() else original(self)

    return get_device


def is_pinned(original: Function) -> Function:
    called_by_script = callers.script_test()

    @wraps(original)
    def pinned(self: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
        # Megatron records the answer in a checkpoint's metadata, and torch checks it against its own.
        if not called_by_script() or callers.calling_module().startswith("megatron."):
            return False
        return sides.of(self) in (sides.Side.PINNED, None)  # a DataLoader's batch is unmarked

    return pinned


def no_npu(check_device: bool = False) -> bool:
    return False


def no_accelerator() -> None:
    return None


def cpu_as_accelerator() -> torch.device:
    return torch.device("cpu")
