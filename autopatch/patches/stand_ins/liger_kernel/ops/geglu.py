"""GeGLU, with the tanh form of GELU."""

import torch.nn.functional as F
from torch import Tensor


class LigerGELUMulFunction:
    @staticmethod
    def apply(a: Tensor, b: Tensor) -> Tensor:
        return F.gelu(a, approximate="tanh") * b
