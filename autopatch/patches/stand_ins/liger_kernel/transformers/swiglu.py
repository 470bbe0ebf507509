"""MLPs with SwiGLU, which are built from a transformers config."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from autopatch.patches.stand_ins import unserved

from .functional import liger_swiglu


class _MLP(nn.Module):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__()
        if config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"{type(self).__name__} needs SiLU, but hidden_act is {config.hidden_act!r}.")
        self.config, self.hidden_size = config, config.hidden_size
        self.intermediate_size = intermediate_size or config.intermediate_size


class LigerSwiGLUMLP(_MLP):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__(config, intermediate_size)
        self.gate_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias=False)
        self.up_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias=False)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(liger_swiglu(self.gate_proj(x), self.up_proj(x)))


class LigerQwen3MoeSwiGLUMLP(LigerSwiGLUMLP):
    pass


class LigerPhi3SwiGLUMLP(_MLP):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gate_up_proj = nn.Linear(self.hidden_size, 2 * self.intermediate_size, bias=False)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(liger_swiglu(*self.gate_up_proj(x).chunk(2, -1)))


class LigerBlockSparseTop2MLP(_MLP):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.hidden_dim, self.ffn_dim = self.hidden_size, self.intermediate_size
        self.w1 = nn.Linear(self.hidden_dim, self.ffn_dim, bias=False)
        self.w2 = nn.Linear(self.ffn_dim, self.hidden_dim, bias=False)
        self.w3 = nn.Linear(self.hidden_dim, self.ffn_dim, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.w2(liger_swiglu(self.w1(x), self.w3(x)))


__getattr__ = unserved.names("device-liger.liger", __name__, "Use a plain layer.", lambda name: name[:5] == "Liger")
