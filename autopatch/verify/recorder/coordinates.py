"""Which rank of one run stands for which of another, and what a rank measures of itself."""

from __future__ import annotations

import resource
import sys
from typing import Any

import torch

from autopatch.patches import context
from autopatch.verify.recorder import link


def megatron_state() -> Any:
    state: Any = sys.modules.get("megatron.core.parallel_state")
    return state if state and state.model_parallel_is_initialized() else None


def of_rank() -> str:
    """Ranks that share their sequences have the same."""
    if state := megatron_state():
        return f"{of_weights()} dp {state.get_data_parallel_rank()}"
    return str(link.rank() // context.cp_size())


def of_weights(are_experts: bool = False) -> str:
    """Under Megatron, ranks that hold the same weights have the same."""
    state = megatron_state()
    stage = state.get_pipeline_model_parallel_rank()
    if are_experts:
        return f"pp {stage} tp {state.get_expert_tensor_parallel_rank()} ep {state.get_expert_model_parallel_rank()}"
    return f"pp {stage} tp {state.get_tensor_model_parallel_rank()}"


def _accelerator() -> Any:
    runtime = getattr(torch, context.device(), None) if context.device() in ("cuda", "npu") else None
    return runtime if runtime and runtime.is_initialized() else None


def wait_for_device() -> None:
    if runtime := _accelerator():
        runtime.synchronize()


def peak_memory() -> int:
    """Of tensors on an accelerator; on a CPU, of the whole process."""
    if runtime := _accelerator():
        return int(runtime.max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
