"""Sends the grouped GEMM of transformers' stacked MoE experts to the kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels.grouped import grouped_matmul_by_ends
from autopatch.kernels.stock import Stock
from autopatch.patches.fusing import layers, recognition
from autopatch.patches.stock_torch import Replaced

RULE = "kernels-transformers.experts"
_REPLACED = Replaced("grouped_mm", "_grouped_mm")


def grouped(original: Function) -> Function:
    return layers.guarded(original, _kernel, RULE, "experts")


def _kernel(input: Tensor, weight: Tensor, offs: Tensor) -> Any:
    if reason := recognition.why_no_kernel(input, weight, replaces=_REPLACED):
        return Stock(reason)
    with torch.autocast(input.device.type, enabled=False):  # autocast does not apply to torch's grouped GEMM either
        return grouped_matmul_by_ends(input.to(weight.dtype), weight, offs)
