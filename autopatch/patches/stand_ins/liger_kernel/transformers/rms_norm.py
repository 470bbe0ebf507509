"""RMSNorm as a module."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from autopatch.patches.stand_ins import unserved

from .functional import liger_rms_norm


class LigerRMSNorm(nn.Module):
    weight: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        row_mode: bool | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        self.register_parameter("weight", initial_weight(hidden_size, init_fn) if elementwise_affine else None)
        self.variance_epsilon, self.offset, self.casting_mode = eps, offset, casting_mode
        self.in_place, self.row_mode, self.elementwise_affine = in_place, row_mode, elementwise_affine

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_rms_norm(hidden_states, self.weight, self.variance_epsilon, self.offset, self.casting_mode)


def initial_weight(hidden_size: int, init_fn: str) -> nn.Parameter:
    if init_fn not in ("ones", "zeros"):
        raise ValueError(f'init_fn must be "ones" or "zeros", and not {init_fn!r}.')
    return nn.Parameter(getattr(torch, init_fn)(hidden_size))


__getattr__ = unserved.names("device-liger.liger", __name__, "Use LigerRMSNorm.", lambda name: name[:5] == "Liger")
