"""Matrix products on oneDNN. ``left`` is [rows, inner] and ``right`` [inner, columns], or batches of these.

The number of tokens may differ at every call, and each new shape costs time and memory. So the tokens are cut into
pieces of a few fixed sizes, and MKL takes the rest. They are the side of ``left`` that is outermost in memory: the rows
in a linear layer and its input's gradient, and the inner side in its weight's gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopatch.kernels import operands
from autopatch.kernels.onednn import primitives

_PIECES = (4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256, 192, 128)
_FEW_TOKENS = (16, 32, 64, 96)  # taken only whole, since a second pass over the weight would cost more than they gain
_SIZES = frozenset(_PIECES + _FEW_TOKENS)
_MIN_WORK = 1 << 23  # multiply-adds for each thread, and more if the tokens have to be cut
_TILE = 1 << 22  # elements in a temporary copy
_VOCABULARY = 8192


def why_stock(ndim: int, addend: Tensor | None, left: Tensor, right: Tensor, **options: Any) -> str:
    """Says why torch's kernel should take this call of an operator on ``ndim`` dimensions, or returns ""."""
    if left.dim() != ndim or right.dim() != ndim:
        return operands.MISFIT
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    tokens, features = (inner, rows) if _is_transposed(left) else (rows, inner)
    if rows * inner * columns < _MIN_WORK * torch.get_num_threads() * (1 if tokens in _SIZES else 4):
        return "a small product"
    # Any side of a batched product may be a sequence's length. Elsewhere, only a vocabulary is both fixed and uneven.
    if any(side % 64 if ndim == 3 else side % 16 and side < _VOCABULARY for side in (features, columns)):
        return "uneven sizes"
    if min(features, columns) < 64 or (tokens < _PIECES[-1] and tokens not in _FEW_TOKENS):
        return "a narrow product"
    return primitives.why_off() or operands.why_not_a_product(addend, left, right, **options)


def _is_transposed(left: Tensor) -> bool:
    return left.stride(-2) == 1 != left.stride(-1)


def _pieces(tokens: int) -> list[slice]:
    pieces, start = [], 0
    while rest := tokens - start:
        size = next((size for size in _PIECES if size <= rest), rest)
        pieces.append(slice(start, start := start + size))
    return pieces


def multiply(
    addend: Tensor | None, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """Returns ``beta * addend + alpha * (left @ right)``."""
    if beta == 0:  # the addend is then ignored, and may hold anything
        addend = None
    is_linear = addend is None or (addend.shape == right.shape[-1:] and beta == 1)
    if left.dim() == 2 and out is None and is_linear and alpha == 1 and _is_one_call(left):
        return primitives.on_onednn(left, right, addend)
    out = operands.product_output(left, right, out)
    if addend is not None and not (addend is out and beta == 1):
        torch.mul(addend.expand(out.shape), beta, out=out)
    for a, b, c in [(left, right, out)] if left.dim() == 2 else zip(left, right, out, strict=True):
        _write(a, b, c, alpha, is_adding=addend is not None)
    return out


def _is_one_call(left: Tensor) -> bool:
    tokens = left.shape[_is_transposed(left)]
    return tokens in _SIZES and (left.is_contiguous() or left.numel() <= _TILE)


def _write(left: Tensor, right: Tensor, out: Tensor, alpha: float, is_adding: bool) -> None:
    """Writes or adds a product to ``out``. oneDNN allocates its results, so they come in tiles."""
    is_transposed = _is_transposed(left)
    if not is_transposed and right.stride(0) == 1 and right.size(1) > 2 * _VOCABULARY:  # as logits are, too wide a tile
        for part, columns in zip(right.split(_VOCABULARY, 1), out.split(_VOCABULARY, 1), strict=True):
            _write(left, part, columns, alpha, is_adding)
        return
    for piece in _pieces(left.shape[is_transposed]):
        is_fixed = piece.stop - piece.start in _SIZES
        product = primitives.on_onednn if is_fixed else primitives.on_mkl
        a, b, c = (left[:, piece], right[piece], out) if is_transposed else (left[piece], right, out[piece])
        width = max(c.size(1), 0 if a.is_contiguous() else a.size(1))
        step = max(2 * _PIECES[-1], 1 << (_TILE // width).bit_length() >> 1)
        for rows in operands.spans(len(a), step):
            tile = product(a[rows], b)
            if is_adding or (is_transposed and piece.start):
                c[rows].add_(tile, alpha=alpha)
            else:
                torch.mul(tile, alpha, out=c[rows])
            del tile  # before the next is made
