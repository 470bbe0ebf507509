"""LayerNorm and RMSNorm with what Megatron asks of a norm: zero-centred gamma and sequence parallelism."""

from __future__ import annotations

import sys
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels.norm import rms_norm
from autopatch.patches import context
from autopatch.patches.megatron import extensions
from autopatch.patches.megatron.extra_state import IgnoresExtraState
from autopatch.patches.stock_torch import Replaced

KINDS = ("LayerNorm", "RMSNorm")
_REPLACED = Replaced("rms_norm")


def _stock_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def fused_rms_norm(*args: Any) -> Tensor:
    if _REPLACED.why_changed():
        return _stock_rms_norm(*args)
    passes = context.passes_check("kernels-megatron.rms-norm", rms_norm, _stock_rms_norm, args, {})
    return (rms_norm if passes else _stock_rms_norm)(*args)


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool = False) -> Tensor:
    """Applies LayerNorm if there is a bias, else RMSNorm. The result has the narrower dtype of ``x`` and ``weight``."""
    if zero_centered or x.dtype != weight.dtype:
        # In half precision, 1 + weight would lose what centring on zero is meant to keep.
        compute_dtype = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
        gamma = weight.to(compute_dtype) + 1 if zero_centered else weight.to(compute_dtype)
        output = normalize(x.to(compute_dtype), gamma, None if bias is None else bias.to(compute_dtype), eps)
        return output.to(min(x.dtype, weight.dtype, key=lambda dtype: dtype.itemsize))
    if bias is not None:
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    # The rule kernels-megatron.rms-norm puts the kernel there, so that it can be turned off and counted.
    utils = sys.modules.get("megatron.core.utils")
    return getattr(utils, "_autopatch_rms_norm", _stock_rms_norm)(x, weight, eps)


class _Norm(IgnoresExtraState):
    zero_centered_gamma = returns_residual = False
    if TYPE_CHECKING:  # nn.LayerNorm or nn.RMSNorm sets these
        weight: nn.Parameter
        eps: Any

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]  # nn.LayerNorm's or nn.RMSNorm's
        if self.zero_centered_gamma:
            nn.init.zeros_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return normalize(input, self.weight, getattr(self, "bias", None), self.eps, self.zero_centered_gamma)


class FusedLayerNorm(_Norm, nn.LayerNorm):
    pass


class FusedRMSNorm(_Norm, nn.RMSNorm):
    pass


def build(config: Any, hidden_size: int, eps: float, **placement: Any) -> _Norm:
    """Builds the norm that ``config`` names. ``placement`` is its ``device`` and ``dtype``."""
    if config.normalization not in KINDS:
        raise ValueError(f"normalization must be one of {KINDS}, not {config.normalization!r}")
    norm = (FusedLayerNorm if config.normalization == "LayerNorm" else FusedRMSNorm)(hidden_size, eps, **placement)
    norm.zero_centered_gamma = config.layernorm_zero_centered_gamma
    norm.reset_parameters()
    if config.normalization == "RMSNorm":
        # Megatron's optimizer may give these a weight decay of their own.
        norm.weight.is_rmsnorm_weight = True  # type: ignore[attr-defined]
    for parameter in norm.parameters():
        # Each rank sees a part of the sequence; this mark makes Megatron add up their gradients.
        parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return norm


def fused_norm(original: Function) -> Function:
    @wraps(original)
    def __new__(cls: type, config: Any, hidden_size: int, eps: float = 1e-5, *args: Any, **kwargs: Any) -> Any:
        if config.normalization in KINDS:
            return build(config, hidden_size, eps)
        return original(cls, config, hidden_size, eps, *args, **kwargs)

    return __new__


class _ApexLayerNorm:
    """Stands in for Apex's autograd function. Megatron's FusedLayerNorm inspects ``forward`` and calls ``apply``."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor, _shape: torch.Size, eps: float) -> Tensor:
        return normalize(x, weight, bias, eps)

    apply = forward


def without_apex(module: ModuleType) -> None:
    extensions.skip_if_works("apex")
    context.assign(module, "FusedLayerNormAffineFunction", _ApexLayerNorm)
    context.assign(module, "HAVE_FUSED_LAYER_NORM", True)
    context.assign(module, "HAVE_PERSIST_LAYER_NORM", False)
