"""What kernels need to know about where a tensor is."""

from __future__ import annotations

import torch
from torch import Tensor

from autopatch.base import outcomes
from autopatch.base.errors import AutopatchError

NPU_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
NOT_AN_NPU_FLOAT = "a dtype other than float16, bfloat16 or float32"


def is_npu(tensor: Tensor) -> bool:
    return bool(tensor.device.type == "npu")


def from_host(values: Tensor, device: torch.device) -> Tensor:
    """A copy on an accelerator, with no host sync. A copy from pageable memory would wait for the stream."""
    return values.pin_memory().to(device, non_blocking=True)


def within_contract(operator: str, limits: dict[str, bool]) -> bool:
    """``limits`` says of each thing that the operator cannot take whether this call has it. The report counts one."""
    for reason, is_broken in limits.items():
        if is_broken:
            outcomes.count_fallback(operator, reason)
            return False
    return True


def first_order_only(output: Tensor) -> Tensor:
    """For the result of a fused NPU operator. Its backward has no derivative, which torch would take for zero."""
    if output.requires_grad and not torch.compiler.is_compiling():
        output.register_hook(_refuse_second_order)
    return output


def _refuse_second_order(_gradient: Tensor) -> None:
    if torch.is_grad_enabled():
        raise AutopatchError(
            "autopatch: the kernels packs use fused NPU operators, which have no second derivatives. "
            "For create_graph=True, run with --disable 'kernels*'."
        )


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes it, autocast considered."""
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def autocast_inputs(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(product_dtype(tensor)) for tensor in tensors]
