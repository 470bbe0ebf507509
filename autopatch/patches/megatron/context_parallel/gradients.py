"""Inside a block each rank has the gradient of its own tokens. The mean over the ranks is the sequence's."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch.distributed as dist
from torch import Tensor

from autopatch.parallel.split import Linear, summed
from autopatch.patches import context
from autopatch.patches.arguments import Function
from autopatch.patches.megatron.context_parallel import groups

_RULE = "context-parallel-megatron.gradients"
_LEAVES_OUT = "leaves out the ranks that share a sequence."
_WITH_PEERS = "get_data_parallel_group(with_context_parallel=True)"


def _mean(gradient: Tensor, group: Any) -> Tensor:
    return summed(gradient, group) / group.size()


def shared(tensor: Any, group: Any) -> Any:
    """For something from outside the block that every rank reads, such as a learned bias."""
    if isinstance(tensor, tuple):
        return tuple(shared(item, group) for item in tensor)
    if not getattr(tensor, "requires_grad", False):
        return tensor
    return Linear.apply(lambda whole: (whole.view_as(whole),), lambda part: (_mean(part, group),), tensor)[0]


def average_unreduced(block: Any, group: Any) -> None:
    """Megatron's DDP takes that mean along with the data-parallel one. A script without it knows of no peers."""
    for parameter in block.parameters():
        if not parameter.requires_grad or hasattr(parameter, "main_grad") or hasattr(parameter, "_is_averaged"):
            continue
        if (mesh := getattr(parameter, "device_mesh", None)) is not None:  # FSDP reduces over it, and calls no hook
            if not set(dist.get_process_group_ranks(group)) <= set(mesh.mesh.flatten().tolist()):
                raise context.refusal(_RULE, f"FSDP's mesh {_LEAVES_OUT} Build it from {_WITH_PEERS}.")
        elif not getattr(parameter, "allreduce", True):
            raise context.refusal(
                _RULE, "with --cp, expert parallelism needs Megatron's DistributedDataParallel around the model."
            )
        elif group.size() > 1:
            parameter.register_hook(partial(_mean, group=group))
        parameter._is_averaged = True


def reduce_over_peers(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        peers, group = groups.peers(), getattr(self, "dp_cp_group", None)  # in 0.12 a script cannot choose it
        if peers and peers.are_hidden and group and not peers.ranks <= set(dist.get_process_group_ranks(group)):
            raise context.refusal(
                _RULE, f"DistributedDataParallel's group {_LEAVES_OUT} Set pg_collection.dp_cp to {_WITH_PEERS}."
            )

    return __init__


def refuse_unreduced_steps(original: Function) -> Function:
    @wraps(original)
    def get_megatron_optimizer(config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core.distributed import DistributedDataParallel

        optimizer, peers = original(config, model_chunks, *args, **kwargs), groups.peers()
        if peers and peers.are_hidden:
            unreduced: set[int] = set()
            for number, chunk in enumerate(model_chunks):
                if isinstance(chunk, DistributedDataParallel):
                    _track(chunk, number, unreduced)
            optimizer.step = partial(_step, optimizer.step, unreduced)
        return optimizer

    return get_megatron_optimizer


def _track(chunk: Any, number: int, unreduced: set[int]) -> None:
    finish = chunk.finish_grad_sync

    def finish_grad_sync(*args: Any, **kwargs: Any) -> Any:
        unreduced.discard(number)
        return finish(*args, **kwargs)

    chunk.finish_grad_sync = finish_grad_sync
    for parameter in chunk.params_with_grad:
        parameter.register_hook(lambda _gradient: unreduced.add(number))


def _step(step: Function, unreduced: set[int], *args: Any, **kwargs: Any) -> Any:
    if unreduced:
        raise context.refusal(
            "context-parallel-megatron.optimizer",
            "the optimizer steps before the gradients are reduced, and with --cp each rank has only those of its own "
            "tokens. Set config.finalize_model_grads_func = finalize_model_grads.",
        )
    return step(*args, **kwargs)
