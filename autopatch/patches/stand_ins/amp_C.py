"""Stands in for Apex's extension: the operators that scale gradients and take their norm.

Each sets ``noop_flag`` to 1 if it meets an infinity or a NaN, and never clears it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopatch.patches.float32_updates import precise
from autopatch.patches.stand_ins import unserved

Lists = Sequence[Sequence[Tensor]]


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """Returns the norm of all the tensors, [1], and the norm of each, which is empty unless ``per_tensor``."""
    norms = torch.stack([precise(tensor).norm().float() for tensor in tensor_lists[0]])
    total = norms.norm().reshape(1)
    _flag_overflow(noop_flag, total)
    return total, norms if per_tensor else norms[:0]


@torch.no_grad()
def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: Any) -> None:
    factor = scale.reshape(()) if isinstance(scale, Tensor) else scale
    for source, output in zip(*tensor_lists, strict=True):
        _flag_overflow(noop_flag, source)
        output.copy_(precise(source) * factor)


@torch.no_grad()
def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, a: float, b: float, arg_to_check: int
) -> None:
    """Writes ``a * x + b * y``. ``arg_to_check`` says where to look for overflow: 0 is x, 1 is y, and -1 is both."""
    for x, y, output in zip(*tensor_lists, strict=True):
        for checked in {0: [x], 1: [y], -1: [x, y]}.get(arg_to_check, []):
            _flag_overflow(noop_flag, checked)
        output.copy_(precise(x) * a + precise(y) * b)


def _flag_overflow(flag: Tensor, values: Tensor) -> None:
    flag.masked_fill_(~values.isfinite().all(), 1)


__getattr__ = unserved.names(
    "device-apex.extension", __name__, "Use apex.optimizers.", lambda name: name.startswith("multi_tensor_")
)
