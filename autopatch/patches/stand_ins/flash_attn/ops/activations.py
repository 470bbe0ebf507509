"""flash-attn's gated activation."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels import swiglu as kernel


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return kernel.swiglu(x, y) if (x.shape, x.dtype) == (y.shape, y.dtype) else F.silu(x) * y
