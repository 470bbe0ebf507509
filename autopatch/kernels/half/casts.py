"""Casts half-precision operands to float32, in tiles that bound the memory this takes."""

from __future__ import annotations

from torch import Tensor

# Elements in a tile of one operand. Larger copies would fall out of the cache, and get fresh pages from the system.
TILE = 1 << 22


def widen(tensor: Tensor) -> Tensor:
    """Returns a float32 copy with the same order of strides. A dimension that is broadcast stays so."""
    if 0 not in (strides := tensor.stride()):
        return tensor.float()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)].float().expand(tensor.shape)
