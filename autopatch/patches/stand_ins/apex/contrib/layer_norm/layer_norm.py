"""``FastLayerNorm``, which differs from ``FusedLayerNorm`` only in its arguments."""

from __future__ import annotations

from torch import Tensor

from autopatch.patches.stand_ins.layers import as_autograd_function

from ...normalization.fused_layer_norm import FusedLayerNorm, fused_layer_norm_affine


def _fast_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False) -> Tensor:
    return fused_layer_norm_affine(x, weight, bias, weight.shape, epsilon)


FastLayerNormFN = as_autograd_function(_fast_layer_norm)


class FastLayerNorm(FusedLayerNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__(hidden_size, eps, memory_efficient=memory_efficient)
        self.epsilon = eps

    def forward(self, x: Tensor) -> Tensor:
        return _fast_layer_norm(x, self.weight, self.bias, self.epsilon)
