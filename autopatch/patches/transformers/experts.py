"""Sends the grouped product of transformers' stacked experts to the kernel."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels.grouped import grouped_matmul
from autopatch.kernels.stock import Stock
from autopatch.patches.arguments import Function
from autopatch.patches.transformers import layers, recognition

RULE = "kernels-transformers.experts"


def grouped(original: Function) -> Function:
    return layers.guarded(original, _kernel, RULE, "experts")


def _kernel(input: Tensor, weight: Tensor, offs: Tensor) -> Any:
    if reason := recognition.why_no_kernel(input, weight):
        return Stock(reason)
    ends = offs.tolist()
    counts = [end - start for start, end in pairwise([0, *ends])]
    spare = len(input) - ends[-1]  # under expert parallelism, the tokens of other ranks' experts
    with torch.autocast(input.device.type, enabled=False):  # as for torch's grouped product
        output = grouped_matmul((input[: ends[-1]] if spare else input).to(weight.dtype), weight, counts)
    return F.pad(output, (0, 0, 0, spare)) if spare else output
