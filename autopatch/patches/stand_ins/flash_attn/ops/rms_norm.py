"""flash-attn's older interface to dropout, residual addition and RMSNorm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .layer_norm import DropoutAddLayerNorm, dropout_add_layer_norm
from .triton import layer_norm


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Any:
    return layer_norm.rms_norm_fn(x, weight, None, eps=epsilon)


def dropout_add_rms_norm(*args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of ``dropout_add_layer_norm``."""
    return dropout_add_layer_norm(*args, **kwargs, _is_rms_norm=True)


class RMSNorm(layer_norm.RMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)


class DropoutAddRMSNorm(DropoutAddLayerNorm):
    _is_rms_norm = True
