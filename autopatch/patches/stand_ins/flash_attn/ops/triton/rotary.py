"""flash-attn's lowest-level rotary function, which models call from autograd functions of their own."""

from __future__ import annotations

from torch import Tensor

from autopatch.patches.flash import rotary


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates ``x``, or with ``conjugate`` rotates it back."""
    output = rotary.rotated(x, cos, -sin if conjugate else sin, interleaved, seqlen_offsets, cu_seqlens)
    return rotary.written_into(x, output) if inplace else output
