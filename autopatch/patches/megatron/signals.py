"""Lets Megatron-LM's exit-signal handler pick a device for its all-gather when the back end is HCCL."""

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
        index = torch.npu.current_device() if local_rank is None else local_rank  # type: ignore[attr-defined]
        return torch.device("npu", index)

    return get_device
