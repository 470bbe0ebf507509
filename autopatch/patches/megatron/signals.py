"""The ranks of Megatron-LM's programs tell each other of a signal to exit."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from autopatch.base.types import Function


def with_hccl(original: Function) -> Function:
    @wraps(original)
    def get_device(local_rank: int | None = None) -> Any:
        if "hccl" not in dist.get_backend():  # it may be one of several, as in "cpu:gloo,npu:hccl"
            return original(local_rank)
        return torch.device("npu", torch.npu.current_device() if local_rank is None else local_rank)

    return get_device
