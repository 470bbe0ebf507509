"""Reads and writes device tensors from the CPU, which is possible because their memory is the host's."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
CPU = torch.device("cpu")
# A card in saturation mode gives 0 for NaN, and the largest number for infinity.
_SATURATES = os.environ.get("FAKE_NPU_SATURATES", "0") != "0"


def view(value: Any, *, copy: bool = False) -> Any:
    """An operator's argument as the CPU takes it. A tensor keeps its memory, unless ``copy`` is set."""
    if isinstance(value, Tensor):
        tensor = value if value.is_cpu else _same_memory(value)
        return aten.clone.default(tensor) if copy else tensor
    if isinstance(value, (list, tuple)):
        return [view(item, copy=copy) for item in value]
    if isinstance(value, torch.Generator):
        return None  # the CPU's default one has been seeded from it
    return CPU if isinstance(value, torch.device) else value


def _same_memory(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return aten.empty.memory_format(tensor.shape, dtype=tensor.dtype, device=CPU)
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    same = aten.empty.memory_format([0], dtype=tensor.dtype, device=CPU)
    aten.set_.source_Storage_storage_offset(same, memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(same, tensor.is_conj())
    torch._C._set_neg(same, tensor.is_neg())
    return same


def fill(result: Any, value: Any, *, is_arithmetic: bool) -> None:
    """Writes ``value`` into each device tensor of ``result``. One for which there is none gets NaN, or -1."""
    if isinstance(result, (list, tuple)):
        for index, part in enumerate(result):
            fill(part, value[index] if index < len(value) else None, is_arithmetic=is_arithmetic)
    elif isinstance(result, Tensor) and result.numel() and (value is not None or not result.is_cpu):
        target = view(result)
        if value is None or not value.numel():  # scratch space, or a gradient that nobody asked for
            aten.fill_.Scalar(target, torch.nan if result.is_floating_point() else -1)
            return
        if value.numel() != result.numel():
            raise RuntimeError(
                f"fake CANN: the result is {list(result.shape)}, and its values are {list(value.shape)}."
            )
        aten.copy_.default(target, value if value.shape == result.shape else value.reshape(result.shape))
        if _SATURATES and is_arithmetic and result.is_floating_point():
            aten.nan_to_num_.default(target)
