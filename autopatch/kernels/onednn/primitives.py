"""Calls oneDNN's matrix product, for a bounded number of shapes.

oneDNN compiles a kernel, its "primitive", for each new shape. That takes a millisecond, and keeps about 650 KiB.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

_MAX_SHAPES = 256
_CPU = DispatchKeySet(DispatchKey.CPU)
_shapes: set[tuple[int | bool, ...]] = set()


def why_off() -> str:
    return "" if torch._C._get_mkldnn_enabled() else "the script turned oneDNN off"


def on_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns ``left @ right + bias``, for matrices with any strides."""
    # Given a weight with gaps, oneDNN falls to a reference kernel that is a thousand times slower.
    weight = right.t()
    if not right.is_contiguous():
        weight = weight.contiguous() if right.stride(0) == 1 else right.contiguous().t()
    shape = (*left.shape, len(weight), weight.is_contiguous(), bias is None)
    if shape not in _shapes:
        if len(_shapes) >= _MAX_SHAPES:
            return on_mkl(left, right, bias)
        _shapes.add(shape)
    bias = None if bias is None else bias.contiguous()
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(left.contiguous(), weight, bias, "none", [], "")
    return output


def on_mkl(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Does the same with torch's own kernel."""
    output: Tensor = torch.ops.aten.mm.default.redispatch(_CPU, left, right)
    return output if bias is None else output.add_(bias)
