"""Groups under ``--cp``, and code that takes each rank for a replica."""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from autopatch.base.types import Function
from autopatch.patches import context, cp_group
from autopatch.patches.torch import callers

_PASSES_IT_ON = ("autopatch.", "torch.distributed.nn.", "torch.autograd.function", "torch.distributed.c10d_logger")
_KNOWS_BETTER = ("accelerate", "transformers", "deepspeed", "megatron", "torch_npu")


def make_groups(original: Function) -> Function:
    @wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        cp_group.group(inspect.signature(original).bind(*args, **kwargs).arguments.get("timeout"))
        return result

    return init_process_group


def same_samples_for_peers(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        given["num_replicas"], given["rank"] = cp_group.as_data_parallel(given.get("num_replicas"), given.get("rank"))
        original(*call.args, **call.kwargs)

    return __init__


def deepspeed_batch_of_groups(original: Function) -> Function:
    @wraps(original)
    def _configure_train_batch_size(self: Any) -> Any:
        ranks = self.world_size
        if dist.is_initialized() and ranks == cp_group.world_size():
            self.world_size = ranks // context.cp_size()
        try:
            return original(self)
        finally:
            self.world_size = ranks

    return _configure_train_batch_size


def warn_of_repeats(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def all_gather(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            given = signature.bind(*args, **kwargs).arguments
            own, group = list(given.values())[1], given.get("group") or dist.group.WORLD
            is_matrix = isinstance(own, torch.Tensor) and own.is_floating_point() and own.dim() >= 2
            if is_matrix and group is not None and (place := _scripts_line()) and _holds_peers(group):
                context.warn(
                    f"under --cp, the {original.__name__} at {place} gets each batch {context.cp_size()} times, once "
                    f"from every rank that shares it. For in-batch negatives, keep the parts [::{context.cp_size()}]."
                )
        return original(*args, **kwargs)

    return all_gather


def _holds_peers(group: Any) -> bool:
    ranks = dist.get_process_group_ranks(group)
    return len({rank // context.cp_size() for rank in ranks}) < len(ranks)


def _scripts_line() -> str:
    """Empty if the call is of a library that knows of groups, or that gathers weights."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_PASSES_IT_ON):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    is_library = callers.is_torch(module) or module.partition(".")[0] in _KNOWS_BETTER
    return "" if is_library else f"{frame.f_code.co_filename}:{frame.f_lineno}"
