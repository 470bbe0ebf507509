"""Apex's optimizers. Their groups and state have Apex's layout, so that checkpoints load on either side."""

from autopatch.patches.stand_ins import unserved

from .fused_adagrad import FusedAdagrad
from .fused_adam import FusedAdam
from .fused_lamb import FusedLAMB
from .fused_novograd import FusedNovoGrad
from .fused_sgd import FusedSGD

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedNovoGrad", "FusedSGD"]
__getattr__ = unserved.names("device-apex.apex", __name__, "Use FusedLAMB.", "FusedMixedPrecisionLamb".__eq__)
