"""Liger's autograd Functions."""

from autopatch.patches.stand_ins import unserved

from .cross_entropy import LigerCrossEntropyFunction
from .fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
from .geglu import LigerGELUMulFunction
from .layer_norm import LigerLayerNormFunction
from .rms_norm import LigerRMSNormFunction
from .rope import LigerRopeFunction
from .swiglu import LigerSiLUMulFunction

__all__ = [
    "LigerCrossEntropyFunction",
    "LigerFusedLinearCrossEntropyFunction",
    "LigerGELUMulFunction",
    "LigerLayerNormFunction",
    "LigerRMSNormFunction",
    "LigerRopeFunction",
    "LigerSiLUMulFunction",
]
__getattr__ = unserved.names("device-liger.liger", __name__, "Use a plain layer.", lambda name: name[:5] == "Liger")
