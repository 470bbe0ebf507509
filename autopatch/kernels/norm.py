"""RMSNorm that saves only its inputs, and one number for each token, for backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.gradients import TensorFunction, gradients_of, may_overwrite, needs_formula


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises ``x`` [..., hidden_size] over its last dimension. ``weight`` [hidden_size] has the same dtype."""
    if devices.is_npu(x):
        limits = {
            devices.NOT_AN_NPU_FLOAT: x.dtype not in devices.NPU_FLOATS,
            "an input that is empty, or has not 2 to 8 dimensions": not (2 <= x.dim() <= 8 and x.numel()),
        }
        if devices.is_supported("npu_rms_norm", limits):
            import torch_npu

            return devices.first_order_only(torch_npu.npu_rms_norm(x, weight, epsilon=eps)[0])
    if x.device.type == "cpu" and not may_overwrite():  # F.rms_norm also works in place on a CPU
        upcast = x.to(torch.promote_types(x.dtype, torch.float32))
        return (upcast * (upcast.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)
    if x.device.type == "cpu" and x.numel():
        return _LeanRMSNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _normalised(x, weight, eps)[0]
    return F.rms_norm(x, weight.shape, weight, eps)


def _normalised(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the output, and the reciprocal of each token's root mean square, [..., 1]."""
    upcast = x.to(torch.promote_types(x.dtype, torch.float32))
    output = upcast * upcast
    rstd = output.mean(-1, keepdim=True).add_(eps).rsqrt_()
    return torch.mul(upcast, rstd, out=output).mul_(weight).to(x.dtype), rstd


def scaled(x: Tensor, weight: Tensor, rstd: Tensor) -> Tensor:
    """Returns the output of the CPU's kernel again, from the tensors that it has saved."""
    return (x * rstd).mul_(weight).to(x.dtype)


class _LeanRMSNorm(TensorFunction):
    """RMSNorm for the CPU, where torch composes it of small operators that save float32 copies of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        output, rstd = _normalised(x, weight, eps)
        ctx.save_for_backward(x, weight, rstd)
        ctx.eps = eps
        return output.data  # its version counter starts at 0, so that a later write in place shows

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        if needs_formula(grad_output):

            def formula(x: Tensor, weight: Tensor) -> Tensor:
                return F.rms_norm(x, weight.shape, weight, ctx.eps)

            return (*gradients_of(formula, (x, weight), ctx.needs_input_grad, grad_output), None)
        grad_output, normed = grad_output.to(rstd.dtype), x * rstd
        product = grad_output * normed
        grad_weight = product.reshape(-1, weight.numel()).sum(0) if ctx.needs_input_grad[1] else None
        projection = product.mul_(weight).mean(-1, keepdim=True)
        grad_input = torch.mul(grad_output, weight, out=product).addcmul_(normed, projection, value=-1).mul_(rstd)
        return grad_input, grad_weight, None
