"""SwiGLU."""

import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels.swiglu import swiglu
from autopatch.patches.stand_ins.layers import is_traced


class LigerSiLUMulFunction:
    @staticmethod
    def apply(a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
        gate = a if gate_multiplier == 1 else a * gate_multiplier
        suits_kernel = a.shape == b.shape and a.dtype == b.dtype and not is_traced()
        output = swiglu(gate, b) if suits_kernel else (F.silu(gate) * b).to(a.dtype)
        return output if down_multiplier == 1 else output * down_multiplier
