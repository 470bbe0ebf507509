"""RMSNorm over the last dimension."""

from __future__ import annotations

import torch
from torch import Tensor

from autopatch.patches.stand_ins import layers


class LigerRMSNormFunction:
    @staticmethod
    def apply(
        X: Tensor,
        W: Tensor | None,
        eps: float,
        offset: float = 0.0,
        casting_mode: str | int = "llama",
        in_place: bool = True,
        row_mode: bool | None = None,
    ) -> Tensor:
        """Returns ``X / rms(X) * (offset + W)``. It rounds only the result, whichever the ``casting_mode``."""
        if casting_mode not in ("llama", "gemma", "none", -1, 0, 1):
            raise ValueError(f'casting_mode must be "llama", "gemma" or "none", and not {casting_mode!r}.')
        if W is not None and offset:
            W = W.to(torch.promote_types(W.dtype, torch.float32)) + offset
        return layers.rms_norm(X, W, X.shape[-1:], eps).to(X.dtype)
