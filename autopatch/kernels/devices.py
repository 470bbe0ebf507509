"""What kernels need to know about where a tensor is."""

from __future__ import annotations

import torch
from torch import Tensor

NPU_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def is_npu(tensor: Tensor) -> bool:
    return bool(tensor.device.type == "npu")


def autocast_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In the dtype that autocast gives to a matrix product."""
    kind = query.device.type
    if not torch.is_autocast_enabled(kind) or query.dtype == torch.float64:
        return query, key, value
    dtype = torch.get_autocast_dtype(kind)
    return query.to(dtype), key.to(dtype), value.to(dtype)
