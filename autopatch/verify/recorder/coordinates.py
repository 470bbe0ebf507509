"""Labels each rank with coordinates that match across runs of different world sizes, and measures its memory."""

from __future__ import annotations

import resource
import sys
from typing import Any

import torch

from autopatch.patches import context
from autopatch.verify.recorder import link


def megatron_state() -> Any:
    """Returns Megatron's ``parallel_state`` module if model parallelism is initialized, or else None."""
    state: Any = sys.modules.get("megatron.core.parallel_state")
    return state if state and state.model_parallel_is_initialized() else None


def of_rank() -> str:
    """Returns this rank's coordinates, which are the same for all ranks of a context-parallel group."""
    if state := megatron_state():
        return f"{of_weights()} dp {state.get_data_parallel_rank()}"
    return str(link.rank() // context.cp_size())


def of_weights(are_experts: bool = False) -> str:
    """Returns this rank's coordinates in Megatron's model, which are the same for ranks with the same weights."""
    state = megatron_state()
    stage = state.get_pipeline_model_parallel_rank()
    if are_experts:
        return f"pp {stage} tp {state.get_expert_tensor_parallel_rank()} ep {state.get_expert_model_parallel_rank()}"
    return f"pp {stage} tp {state.get_tensor_model_parallel_rank()}"


def _accelerator() -> Any:
    runtime = getattr(torch, context.device(), None) if context.device() in ("cuda", "npu") else None
    return runtime if runtime and runtime.is_initialized() else None


def synchronize() -> None:
    if runtime := _accelerator():
        runtime.synchronize()


def peak_memory() -> int:
    """Returns the peak bytes of tensors on the accelerator, or on a CPU the process's peak resident size."""
    if runtime := _accelerator():
        return int(runtime.max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
