"""Apex's layer norm and RMSNorm.

Unlike torch's, they return autocast's dtype under autocast. Otherwise they return the input's, or the weight's in the
"mixed" forms. ``memory_efficient`` changes only what Apex saves for backward, and has no effect here.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.kernels.devices import autocast_inputs
from autopatch.patches.stand_ins import layers

Shape = Sequence[int]


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return layers.layer_norm(autocast_inputs(input)[0], None, None, normalized_shape, eps)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    input, weight, bias = autocast_inputs(input, weight, bias)
    return layers.layer_norm(input, weight, bias, normalized_shape, eps).to(input.dtype)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    input, weight, bias = autocast_inputs(input, weight, bias)
    return layers.layer_norm(input, weight, bias, normalized_shape, eps).to(weight.dtype)


def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    return layers.rms_norm(autocast_inputs(input)[0], None, normalized_shape, eps)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    input, weight = autocast_inputs(input, weight)
    return layers.rms_norm(input, weight, normalized_shape, eps).to(input.dtype)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    input, weight = autocast_inputs(input, weight)
    return layers.rms_norm(input, weight, normalized_shape, eps).to(weight.dtype)


def manual_rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float) -> Tensor:
    output = layers.rms_norm(input, weight, normalized_shape, eps)
    return output.to(torch.promote_types(input.dtype, torch.float32) if weight is None else weight.dtype)


FusedLayerNormFunction = layers.as_autograd_function(fused_layer_norm)
FusedLayerNormAffineFunction = layers.as_autograd_function(fused_layer_norm_affine)
FusedLayerNormAffineMixedDtypesFunction = layers.as_autograd_function(mixed_dtype_fused_layer_norm_affine)
FusedRMSNormFunction = layers.as_autograd_function(fused_rms_norm)
FusedRMSNormAffineFunction = layers.as_autograd_function(fused_rms_norm_affine)
FusedRMSNormAffineMixedDtypesFunction = layers.as_autograd_function(mixed_dtype_fused_rms_norm_affine)


class _Norm(nn.Module):
    """Is no subclass of torch's norms, as Apex's are not: scripts choose weight decay and initial values by class."""

    weight: Tensor
    bias: Tensor
    _parameter_names: tuple[str, ...]

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__()
        is_number = isinstance(normalized_shape, Integral)
        self.normalized_shape = torch.Size([normalized_shape] if is_number else normalized_shape)
        self.eps, self.elementwise_affine, self.memory_efficient = eps, elementwise_affine, memory_efficient
        for name in self._parameter_names:
            parameter = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name in self._parameter_names if self.elementwise_affine else ():
            nn.init.constant_(getattr(self, name), 1.0 if name == "weight" else 0.0)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class _Mixed(_Norm):
    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        if not kwargs.get("elementwise_affine", True):
            raise RuntimeError(f"{type(self).__name__} does not support elementwise_affine=False.")
        super().__init__(normalized_shape, eps, memory_efficient=memory_efficient)


class FusedLayerNorm(_Norm):
    _parameter_names = ("weight", "bias")

    def forward(self, input: Tensor) -> Tensor:
        if self.elementwise_affine:
            return fused_layer_norm_affine(input, self.weight, self.bias, self.normalized_shape, self.eps)
        return fused_layer_norm(input, self.normalized_shape, self.eps)


class FusedRMSNorm(_Norm):
    _parameter_names = ("weight",)

    def forward(self, input: Tensor) -> Tensor:
        if self.elementwise_affine:
            return fused_rms_norm_affine(input, self.weight, self.normalized_shape, self.eps)
        return fused_rms_norm(input, self.normalized_shape, self.eps)


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return mixed_dtype_fused_layer_norm_affine(input, self.weight, self.bias, self.normalized_shape, self.eps)


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    def forward(self, input: Tensor) -> Tensor:
        return mixed_dtype_fused_rms_norm_affine(input, self.weight, self.normalized_shape, self.eps)
