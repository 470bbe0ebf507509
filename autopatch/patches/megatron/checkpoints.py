"""Stages distributed checkpoints in pageable memory, as the forked writers cannot read an NPU's pinned memory."""

from __future__ import annotations

from functools import wraps
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from autopatch.base.types import Function
from autopatch.patches.arguments import editing


def in_pageable_memory(original: Function) -> Function:
    blocking = editing(original, non_blocking=lambda _: False)  # a non-blocking copy lands in pinned memory

    @wraps(original)
    def preload_tensors(*args: Any, **kwargs: Any) -> Any:
        return tree_map_only(Tensor, _unpinned, blocking(*args, **kwargs))

    return preload_tensors


def _unpinned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_pinned() else tensor
