"""Layer norm as a module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .functional import liger_layer_norm
from .rms_norm import initial_weight


class LigerLayerNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: Any = None,  # this and the next two choose among Liger's GPU kernels
        mode: Any = None,
        backend: Any = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.eps, self.variance_epsilon = hidden_size, eps, eps
        self.weight = initial_weight(hidden_size, init_fn)
        # Liger always trains a bias. The argument only makes it start at random.
        self.bias = nn.Parameter(torch.randn(hidden_size) if bias else torch.zeros(hidden_size))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)
