"""Device helpers for the kernels: the limits of NPU operators, copies from the host, and autocast dtypes."""

from __future__ import annotations

import torch
from torch import Tensor

from autopatch.base import outcomes
from autopatch.base.errors import AutopatchError

NPU_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
NOT_AN_NPU_FLOAT = "a dtype other than float16, bfloat16 or float32"


def is_npu(tensor: Tensor) -> bool:
    return tensor.device.type == "npu"


def from_host(values: Tensor, device: torch.device) -> Tensor:
    """Copies a CPU tensor to an accelerator through pinned memory, because a pageable copy is a host sync."""
    return values.pin_memory().to(device, non_blocking=True)


def is_supported(operator: str, limits: dict[str, bool]) -> bool:
    """Says whether an NPU operator supports a call. If not, it counts a fallback for the report.

    ``limits`` maps the description of each unsupported case to whether this call is such a case.
    """
    for reason, is_exceeded in limits.items():
        if is_exceeded:
            outcomes.count_fallback(operator, reason)
            return False
    return True


def first_order_only(output: Tensor) -> Tensor:
    """Returns a fused NPU operator's output, with a hook that raises in a backward with ``create_graph=True``.

    The operator's backward has no derivative, which torch would silently treat as zero.
    """
    if output.requires_grad and not torch.compiler.is_compiling():
        output.register_hook(_refuse_second_order)
    return output


def _refuse_second_order(_gradient: Tensor) -> None:
    if torch.is_grad_enabled():
        raise AutopatchError(
            "autopatch: the kernels packs use fused NPU operators, which have no second derivatives. "
            "For create_graph=True, run with --disable 'kernels*'."
        )


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype that this tensor has as the input of a matmul, after autocast if that is on."""
    device_type = tensor.device.type
    is_cast = torch.is_autocast_enabled(device_type) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device_type) if is_cast else tensor.dtype


def autocast_inputs(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(matmul_dtype(tensor)) for tensor in tensors]
