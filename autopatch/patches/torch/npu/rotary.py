"""MindSpeed's rotary operator, without the extension that it would compile against CANN."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autopatch.patches import context

if TYPE_CHECKING:
    from torch import Tensor


def rotary_position_embedding(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> Tensor:
    from autopatch.kernels import rotary  # this module also loads where the rule is overridden, and there is no torch

    if mode not in (0, 1):
        raise context.refusal("compat-operators.rotary", f"mode is 0 (halves) or 1 (interleaved), not {mode!r}.")
    return rotary.rotate(x, cos.to(x.dtype), sin.to(x.dtype), interleaved=mode == 1)
