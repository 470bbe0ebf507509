"""Learns the rank of a process that has none in its environment, such as a child of ``mp.spawn`` or of Lightning."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch.distributed as dist

from autopatch.base import process
from autopatch.base.types import Function


def note_rank(original: Function) -> Function:
    @wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if dist.is_initialized() and dist.get_world_size() > 1:
            process.join_group(dist.get_rank())
        return result

    return init_process_group
