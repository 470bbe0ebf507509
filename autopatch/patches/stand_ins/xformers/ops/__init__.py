"""Stands in for xformers' operators: attention, and those that DINOv2 and its like import together with it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from autopatch.kernels import swiglu

from . import fmha
from .fmha import (
    AttentionBias,
    AttentionOp,
    LowerTriangularMask,
    MemoryEfficientAttentionCutlassFwdFlashBwOp,
    MemoryEfficientAttentionCutlassOp,
    MemoryEfficientAttentionFlashAttentionOp,
    memory_efficient_attention,
    memory_efficient_attention_forward,
)

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "SwiGLU",
    "fmha",
    "index_select_cat",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
    "scaled_index_add",
    "unbind",
]


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """Returns the chosen rows of every source, flattened and joined."""
    return torch.cat([source.index_select(0, rows).flatten() for source, rows in zip(sources, indices, strict=True)])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Adds ``alpha * scaling * source`` to some rows of ``input``, in place."""
    return input.index_add_(0, index, (source if scaling is None else source * scaling).to(input.dtype), alpha=alpha)


class SwiGLU(nn.Module):
    """A gated MLP, with xformers' parameter names."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features, self.op = in_features, None
        self.hidden_features, self.out_features = hidden_features or in_features, out_features or in_features
        self.w12 = nn.Linear(in_features, 2 * self.hidden_features, bias) if _pack_weights else None
        if self.w12 is None:
            self.w1, self.w2 = (nn.Linear(in_features, self.hidden_features, bias) for _ in range(2))
        self.w3 = nn.Linear(self.hidden_features, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gated = swiglu.swiglu(self.w1(x), self.w2(x)) if self.w12 is None else swiglu.swiglu_of_halves(self.w12(x))
        output: Tensor = self.w3(gated)
        return output
