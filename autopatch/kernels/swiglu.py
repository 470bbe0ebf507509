"""SwiGLU, ``silu(gate) * up``, in a form that saves only its inputs for backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.gradients import TensorFunction, gradients_of, may_overwrite, needs_formula


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns ``silu(gate) * up``, for two tensors of the same shape and dtype."""
    if _suits_npu(gate):
        return _on_npu(torch.cat([gate, up], -1))
    return _portable(gate, up)


def swiglu_of_halves(gate_and_up: Tensor) -> Tensor:
    """Returns SwiGLU of gate and up concatenated along the last dimension: from [..., 2 * n] to [..., n]."""
    return _on_npu(gate_and_up) if _suits_npu(gate_and_up) else _portable(*gate_and_up.chunk(2, -1))


def _suits_npu(x: Tensor) -> bool:
    return devices.is_npu(x) and devices.is_supported(
        "npu_swiglu",
        {
            devices.NOT_AN_NPU_FLOAT: x.dtype not in devices.NPU_FLOATS,
            "an input that is empty, or has over 8 dimensions": x.dim() > 8 or not x.numel(),
        },
    )


def _on_npu(gate_and_up: Tensor) -> Tensor:
    import torch_npu

    return devices.first_order_only(torch_npu.npu_swiglu(gate_and_up, dim=-1))


def _portable(gate: Tensor, up: Tensor) -> Tensor:
    if not may_overwrite():
        return F.silu(gate) * up
    return _LeanSwiGLU.apply(gate, up) if torch.is_grad_enabled() else F.silu(gate).mul_(up)


class _LeanSwiGLU(TensorFunction):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up).data  # its version counter starts at 0, so that a later write in place shows

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if needs_formula(grad_output):
            return (*gradients_of(lambda gate, up: F.silu(gate) * up, (gate, up), ctx.needs_input_grad, grad_output),)
        grad_gate = grad_output * up
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, F.silu(gate).mul_(grad_output)
