"""Keeps a run on the CPU from starting an NPU, although torch_npu is loaded and has patched torch."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import NoReturn

from autopatch.patches import context


def no_cards() -> int:
    return 0


def refuse_start() -> NoReturn:
    cause = "this call would start an NPU, and the device is cpu. To use the NPU, give --device npu."
    raise context.refusal("device-npu.no-start", cause)


def stock_helpers(torch_npu: ModuleType) -> None:
    """Undoes torch_npu's changes to optimizers, DataLoader and checkpointing, which query the NPU for CPU tensors."""
    import torch

    optimizer = sys.modules["torch.optim.optimizer"]
    context.assign(
        optimizer,
        "_get_foreach_kernels_supported_devices",
        torch.utils._foreach_utils._get_foreach_kernels_supported_devices,
    )
    workers = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    if stock := getattr(torch_npu.utils._module, "origin_mpdl_iter_init", None):
        context.assign(workers, "__init__", stock)
    context.assign(torch.utils.checkpoint.DefaultDeviceType, "_default_device_type", "cpu")
