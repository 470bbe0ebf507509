"""Gives accelerate FSDP and float16 on the CPU, where it would silently run DDP and float32."""

from __future__ import annotations

import inspect
import os
from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function


def scale_float16(original: Function) -> Function:
    """Turns on autocast and loss scaling. The rest of ``Accelerator`` reads only these two attributes."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        has_own_precision = self.distributed_type in ("DEEPSPEED", "MEGATRON_LM")
        if self.state.mixed_precision != "fp16" or self.native_amp or has_own_precision:
            return
        options = self.scaler_handler.to_kwargs() if self.scaler_handler is not None else {}
        scaler: type[torch.amp.GradScaler] = torch.amp.GradScaler
        if self.distributed_type == "FSDP" and not getattr(self, "is_fsdp2", False):
            # Each rank sees only its shard of the gradients, and all must skip the same steps.
            from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

            scaler = ShardedGradScaler
        self.native_amp, self.scaler = True, scaler("cpu", **options)

    return __init__


def allow_fsdp(original: Function) -> Function:
    """Presents a job of CPU ranks as one of GPUs, which is what ``AcceleratorState`` turns into an FSDP job."""
    signature = inspect.signature(original)

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from accelerate.state import DistributedType, PartialState

        given = signature.bind(self, *args, **kwargs).arguments
        wants_fsdp = given.get("fsdp_plugin") or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        if not (wants_fsdp and given.get("_from_accelerator")):
            original(self, *args, **kwargs)
            return
        process = PartialState(**given.get("kwargs", {}))
        if process.distributed_type is DistributedType.MULTI_CPU and not self._shared_state:
            process.distributed_type = DistributedType.MULTI_GPU
        try:
            original(self, *args, **kwargs)
        finally:
            if process.distributed_type is DistributedType.MULTI_GPU:
                process.distributed_type = DistributedType.MULTI_CPU

    return __init__


def cuda_backend(*args: Any, **kwargs: Any) -> tuple[str, Any]:
    return "cuda", torch.cuda


def has_cuda() -> bool:
    return True
