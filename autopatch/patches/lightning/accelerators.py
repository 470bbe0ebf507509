"""Makes Lightning's CUDA accelerator drive the chosen device.

Lightning is told that CUDA is there, so it picks that accelerator and allows FSDP and float16. Its devices and calls
then go through the rules for torch. These patches cover the few places where it looks at a device itself.
"""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch.cpu import sides
from autopatch.patches.torch.names import map_backend


def accept_chosen_device(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def setup_device(self: Any, device: torch.device) -> None:
        if device.type == target:
            torch.cuda.set_device(device)  # the original also advises on NVIDIA's Tensor Cores
        else:
            original(self, device)

    return setup_device


def any_indices(original: Function) -> Function:
    """Accepts any device indices, because each one stands for a process on the one CPU."""

    @wraps(original)
    def _sanitize_gpu_ids(gpus: list[int], *args: Any, **kwargs: Any) -> Any:
        return gpus if min(gpus, default=0) >= 0 else original(gpus, *args, **kwargs)

    return _sanitize_gpu_ids


def check_requested_indices(original: Function) -> Function:
    """Gives the DeepSpeed strategy's check the indices that were asked for, which a CPU device does not keep."""

    @wraps(original)
    def _validate_device_index_selection(parallel_devices: list[torch.device]) -> Any:
        indices: list[Any] = [sides.index_of(device) for device in parallel_devices]
        return original([torch.device("cpu", index) for index in indices])

    return _validate_device_index_selection


def hccl_for_the_npu(original: Function) -> Function:
    @wraps(original)
    def _get_default_process_group_backend_for_device(device: torch.device) -> Any:
        return map_backend("nccl", "npu") if device.type == "npu" else original(device)

    return _get_default_process_group_backend_for_device
