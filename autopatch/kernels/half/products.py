"""Matrix products through float32. ``left`` is [rows, inner] and ``right`` [inner, columns], or batches of these."""

from __future__ import annotations

from itertools import product
from typing import Any

import torch
from torch import Tensor

from autopatch.kernels import operands
from autopatch.kernels.half import casts

_MIN_WORK = 1 << 17  # multiply-adds, below which the casts take longer than torch's slowest kernel
_FEW_ROWS = 8
_MIN_TILE = 1 << 17  # elements; so many stay in a core's own cache


def why_stock(ndim: int, addend: Tensor | None, left: Tensor, right: Tensor, **options: Any) -> str:
    """Says why torch's kernel should take this call of an operator on ``ndim`` dimensions, or returns ""."""
    left_shape, right_shape = left.shape, right.shape
    if not len(left_shape) == len(right_shape) == ndim:
        return operands.MISFIT
    rows, columns = left_shape[-2], right_shape[-1]
    # For this layout, which is a linear layer's, torch has a fast dot product that reads the weight once for each row.
    if (rows <= _FEW_ROWS or columns <= _FEW_ROWS) and left.stride()[-1] == 1 == right.stride()[-2]:
        return "a few rows, as in decoding"
    if left.numel() * columns < _MIN_WORK:
        return "a small product"
    return operands.why_not_a_product(addend, left, right, **options)


def multiply(
    addend: Tensor | None, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """Returns ``beta * addend + alpha * (left @ right)``. Each tile of it is summed in float32, and then rounded."""
    out = operands.product_output(left, right, out)
    shape = out.shape
    # With a beta of 0 the addend is ignored, and may hold anything.
    addend = None if addend is None or beta == 0 else addend.expand(shape)
    # A narrow product uses each element of its large operand only a few times, so the copy must not leave the cache.
    limit = min(casts.TILE, _MIN_TILE * max(1, min(*shape[-2:], left.shape[-1]) // 8))
    if max(left.numel(), right.numel(), out.numel()) <= limit:
        return out.copy_(_add_product(None if addend is None else addend.float(), left, right, beta, alpha))

    *tile, inner = _tile(limit, *shape, left.shape[-1])
    for *batch, rows, columns in product(*map(operands.spans, shape, tile)):
        place = (*batch, rows, columns)
        total = None if addend is None else addend[place].float()
        for span in operands.spans(left.shape[-1], inner):
            scale = 1 if span.start else beta
            total = _add_product(total, left[(*batch, rows, span)], right[(*batch, span, columns)], scale, alpha)
        assert total is not None
        out[place].copy_(total)
    return out


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    if total is None:
        total = (torch.mm if left.dim() == 2 else torch.bmm)(casts.widen(left), casts.widen(right))
        return total if alpha == 1 else total.mul_(alpha)
    add_ = total.addmm_ if left.dim() == 2 else total.baddbmm_
    return add_(casts.widen(left), casts.widen(right), beta=beta, alpha=alpha)


def _tile(limit: int, *sizes: int) -> list[int]:
    """Returns a tile's [batch,] rows, columns and inner size. Square tiles need the fewest casts for their work."""
    sides = list(sizes[-3:])
    while (area := max(sides) * sorted(sides)[1]) > limit:
        sides[sides.index(max(sides))] = 1 << (max(sides) - 1).bit_length() >> 1  # the next lower power of 2
    return [limit // area, *sides][-len(sizes) :]
