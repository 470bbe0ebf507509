"""flash-attn's dropout, residual addition and LayerNorm or RMSNorm in one call."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopatch.kernels import norm
from autopatch.patches.flash import attention

_RULE = "device-flash-attn.flash-attn-2"


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Normalises ``dropout(x * rowscale) + dropout(x1) + residual``.

    It returns the output; then a second one, if there is ``weight1``; then the sum, with ``prenorm``; then the two
    masks of what dropout kept, with ``return_dropout_mask``.
    """
    attention.refuse_given(_RULE, "layer_norm_fn", out=out, residual_out=residual_out)
    precise = torch.promote_types(x.dtype, torch.float32)
    total, masks = x, [None, None]
    if dropout_p > 0 or any(term is not None for term in (rowscale, x1, residual)):
        total = x.to(precise) if rowscale is None else x.to(precise) * rowscale.detach().reshape(*x.shape[:-1], 1)
        total, masks[0] = _dropout(total, dropout_p)
        if x1 is not None:
            second, masks[1] = _dropout(x1.to(precise), dropout_p)
            total = total + second
        total = total if residual is None else total + residual

    results: list[Tensor | None] = []
    with torch.autocast(x.device.type, enabled=False):
        for scale, shift in ((weight, bias), (weight1, bias1)):
            if scale is not None:
                scale = scale.to(precise) + 1 if zero_centered_weight else scale
                results.append(_normalised(total, scale, shift, eps, is_rms_norm).to(out_dtype or x.dtype))
    if prenorm:
        results.append(total.to(residual.dtype if residual is not None else precise if residual_in_fp32 else x.dtype))
    if return_dropout_mask:
        results += masks
    return tuple(results) if len(results) > 1 else results[0]


def _dropout(x: Tensor, probability: float) -> tuple[Tensor, Any]:
    if not probability:
        return x, None
    kept = torch.rand_like(x) >= probability  # the mask of an NPU's own dropout is packed into bits
    return x * kept / (1 - probability), kept


def _normalised(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, is_rms_norm: bool) -> Tensor:
    if any(each is not None and each.dtype != x.dtype for each in (weight, bias)):
        precise = torch.promote_types(x.dtype, torch.float32)
        x, weight, bias = x.to(precise), weight.to(precise), None if bias is None else bias.to(precise)
    if not is_rms_norm:
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    output = norm.rms_norm(x, weight, eps)
    return output if bias is None else output + bias


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Is ``layer_norm_fn`` with ``is_rms_norm=True``."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        zero_centered_weight, True, *args, **kwargs,
    )  # fmt: skip


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """Is ``layer_norm_fn`` followed by a linear layer."""
    normed, total = layer_norm_fn(
        x, norm_weight, norm_bias, residual, eps=eps, prenorm=True, residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm,
    )  # fmt: skip
    output = F.linear(normed, linear_weight.to(x.dtype), None if linear_bias is None else linear_bias.to(x.dtype))
    return (output, total) if prenorm else output


class RMSNorm(nn.Module):
    bias: None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p > 0 else None
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        dropout = self.drop.p if self.training and self.drop else 0.0
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, dropout_p=dropout, prenorm=prenorm,
            residual_in_fp32=residual_in_fp32, zero_centered_weight=self.zero_centered_weight,
        )  # fmt: skip
