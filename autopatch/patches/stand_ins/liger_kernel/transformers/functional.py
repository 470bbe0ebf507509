"""Liger's layers and losses as functions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopatch.patches.stand_ins import unserved
from autopatch.patches.stand_ins.liger_losses import Results

from .. import ops


@dataclass
class CrossEntropyOutput:
    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def _packed(results: Results) -> Any:
    return results[0] if all(extra is None for extra in results[1:]) else CrossEntropyOutput(*results)


def liger_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,  # Liger ignores this and ``reduce``
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Any:
    results = ops.LigerCrossEntropyFunction.apply(
        input, target, weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap, return_z_loss,
        return_token_accuracy, return_predicted_tokens, loss_dtype, in_place,
    )  # fmt: skip
    return _packed(results)


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    chunk_mem_const: int = 1,
) -> Any:
    results = ops.LigerFusedLinearCrossEntropyFunction.apply(
        input, weight, target, bias, ce_weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap,
        return_z_loss, accum_dtype, use_token_scaling, return_token_accuracy, return_predicted_tokens,
    )  # fmt: skip
    return _packed(results)


liger_geglu = ops.LigerGELUMulFunction.apply
liger_layer_norm = ops.LigerLayerNormFunction.apply
liger_rms_norm = ops.LigerRMSNormFunction.apply
liger_rope = ops.LigerRopeFunction.apply
liger_swiglu = ops.LigerSiLUMulFunction.apply
__getattr__ = unserved.names("device-liger.liger", __name__, "Use a plain layer.", lambda name: name[:6] == "liger_")
