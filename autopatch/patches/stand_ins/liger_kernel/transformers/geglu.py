"""An MLP with GeGLU, which is built from a transformers config."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .functional import liger_geglu


class LigerGEGLUMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias=False)
        self.up_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias=False)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(liger_geglu(self.gate_proj(x), self.up_proj(x)))
