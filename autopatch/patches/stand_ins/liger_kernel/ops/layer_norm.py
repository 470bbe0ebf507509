"""Layer norm over the last dimension."""

from torch import Tensor

from autopatch.patches.stand_ins import layers


class LigerLayerNormFunction:
    @staticmethod
    def apply(X: Tensor, W: Tensor, B: Tensor, eps: float) -> Tensor:
        return layers.layer_norm(X, W, B, X.shape[-1:], eps).to(X.dtype)
