"""Compresses a tensor into a sketch: a random projection onto 248 sums with random signs.

The projection is linear, so the sketches of shards add up. It preserves norms on average, so the distance between two
sketches estimates that between their tensors.
"""

from __future__ import annotations

import random
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_SUMS, _COLUMNS, _ROWS = 8, 31, 2**15  # a prime number of columns lines up with no layer's width
SIZE = _SUMS * _COLUMNS


@cache
def _signs(device: torch.device) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    bits = torch.randint(2, (_SUMS, _ROWS), generator=generator, dtype=torch.float32, device="cpu")
    return (2 * bits - 1).to(device)


def whole(tensor: Tensor) -> Tensor:
    """Returns the full value of a DTensor, which is a collective, and any other tensor unchanged."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@torch.no_grad()
def of(tensor: Tensor | None) -> list[float]:
    """Returns a tensor's sketch, or its values if they are fewer. None, a missing gradient, gives an empty list."""
    if tensor is None:
        return []
    flat = whole(tensor).detach().to_dense()
    flat = (torch.view_as_real(flat) if flat.is_complex() else flat).reshape(-1)
    if len(flat) <= SIZE:
        return list(flat.float().tolist())
    total, flips = flat.new_zeros(_SUMS, _COLUMNS, dtype=torch.float32), random.Random(0)
    with torch.autocast(flat.device.type, enabled=False):
        for part in flat.split(_ROWS * _COLUMNS):
            rows = F.pad(part.float(), (0, -len(part) % _COLUMNS)).view(-1, _COLUMNS)
            flip = total.new_tensor(flips.choices((-1, 1), k=_SUMS))[:, None]
            total += flip * torch.ops.aten.mm(_signs(flat.device)[:, : len(rows)], rows)  # no rule reaches aten
    return list((total / _SUMS**0.5).flatten().tolist())
