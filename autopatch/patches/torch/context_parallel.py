"""Creates the groups for ``--cp``, and corrects code that takes every rank for a data-parallel replica."""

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

_FORWARDING_MODULES = (
    "autopatch.",
    "torch.distributed.nn.",
    "torch.autograd.function",
    "torch.distributed.c10d_logger",
)
_TRUSTED_LIBRARIES = ("accelerate", "transformers", "deepspeed", "megatron", "torch_npu")


def make_groups(original: Function) -> Function:
    @wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        cp_group.group(inspect.signature(original).bind(*args, **kwargs).arguments.get("timeout"))
        return result

    return init_process_group


def same_samples_in_group(original: Function) -> Function:
    """Makes ``DistributedSampler`` give the same samples to all ranks of a context-parallel group."""
    signature = inspect.signature(original)

    @wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        given["num_replicas"], given["rank"] = cp_group.as_data_parallel(given.get("num_replicas"), given.get("rank"))
        original(*call.args, **call.kwargs)

    return __init__


def deepspeed_batch_of_groups(original: Function) -> Function:
    """Makes DeepSpeed count each context-parallel group as one replica when it works out batch sizes."""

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
    """Warns when the script all-gathers a matrix, such as embeddings, from ranks that hold the same batch."""
    signature = inspect.signature(original)

    @wraps(original)
    def all_gather(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            given = signature.bind(*args, **kwargs).arguments
            tensor, group = list(given.values())[1], given.get("group") or dist.group.WORLD
            is_matrix = isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.dim() >= 2
            if is_matrix and group is not None and (place := _script_location()) and _has_ranks_sharing_a_batch(group):
                context.warn(
                    f"under --cp, the {original.__name__} at {place} gets each batch {context.cp_size()} times, once "
                    f"from every rank that shares it. For in-batch negatives, keep the parts [::{context.cp_size()}]."
                )
        return original(*args, **kwargs)

    return all_gather


def _has_ranks_sharing_a_batch(group: dist.ProcessGroup) -> bool:
    ranks = dist.get_process_group_ranks(group)
    return len({rank // context.cp_size() for rank in ranks}) < len(ranks)


def _script_location() -> str:
    """Returns the caller's "file:line", or "" for a library that handles the groups itself or gathers weights."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_FORWARDING_MODULES):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    is_library = callers.is_torch(module) or module.partition(".")[0] in _TRUSTED_LIBRARIES
    return "" if is_library else f"{frame.f_code.co_filename}:{frame.f_lineno}"
