"""RMSNorm that keeps only its input, and one number for each token, for backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from autopatch.kernels import devices


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last dimension. The weight has the input's dtype."""
    if devices.is_npu(x) and x.dtype in devices.NPU_FLOATS and 2 <= x.dim() <= 8 and x.numel():
        import torch_npu

        return torch_npu.npu_rms_norm(x, weight, epsilon=eps)[0]
    if x.device.type == "cpu" and torch.is_grad_enabled():
        return _LeanRMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


class _LeanRMSNorm(torch.autograd.Function):  # type: ignore[misc]
    """On a CPU torch composes the norm of small steps, which keep float32 copies of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        inverse = precise.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (precise * inverse).mul_(weight).to(x.dtype)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse = ctx.saved_tensors
        upstream, normed = upstream.to(inverse.dtype), x * inverse
        product = upstream * normed
        of_weight = product.reshape(-1, weight.numel()).sum(0)
        along_input = product.mul_(weight).mean(-1, keepdim=True)
        return (upstream * weight).addcmul_(normed, along_input, value=-1).mul_(inverse), of_weight, None
