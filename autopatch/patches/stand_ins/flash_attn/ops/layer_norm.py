"""flash-attn's older interface to dropout, residual addition and LayerNorm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .triton.layer_norm import layer_norm_fn


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Any:
    return layer_norm_fn(x, weight, bias, eps=epsilon)


def dropout_add_layer_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    *,
    _is_rms_norm: bool = False,
) -> Any:
    """Normalises ``dropout(x0 * rowscale * layerscale) + residual``. It may also return that sum, and the mask."""
    output, total, kept, _ = layer_norm_fn(
        x0 if layerscale is None else x0.float() * layerscale, weight, bias, residual, eps=epsilon, dropout_p=dropout_p,
        rowscale=rowscale, prenorm=True, residual_in_fp32=residual_in_fp32, is_rms_norm=_is_rms_norm,
        return_dropout_mask=True, out_dtype=x0.dtype,
    )  # fmt: skip
    results = [output]
    if prenorm:
        results.append(total if residual is not None or residual_in_fp32 else total.to(x0.dtype))
    if return_dropout_mask:
        results.append(torch.ones_like(x0, dtype=torch.uint8) if kept is None else kept.to(torch.uint8))
    return tuple(results) if len(results) > 1 else output


class DropoutAddLayerNorm(nn.Module):
    _is_rms_norm = False

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.bias = None if self._is_rms_norm else nn.Parameter(torch.zeros_like(self.weight))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        return dropout_add_layer_norm(
            x0, residual, self.weight, self.bias, self.p if self.training else 0.0, self.eps, prenorm=self.prenorm,
            residual_in_fp32=self.residual_in_fp32, _is_rms_norm=self._is_rms_norm,
        )  # fmt: skip
