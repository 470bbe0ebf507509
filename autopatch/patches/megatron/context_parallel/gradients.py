"""Inside a block each rank has the gradient of its own tokens. The mean over the ranks is the sequence's."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.base.types import Function
from autopatch.parallel.gradients import Region, entering
from autopatch.parallel.split import Collective, summed
from autopatch.patches import context
from autopatch.patches.megatron.context_parallel import groups
from autopatch.patches.torch.averaging import Wrappers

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
    return entering(Collective.apply(lambda whole: (whole.view_as(whole),), lambda x: (_mean(x, group),), tensor)[0])


def region_of(block: Any, group: Any) -> Region:
    """For whatever else the block reads. Its own parameters have hooks, which also see a fused layer's backward."""
    own, wrappers = set(map(id, block.parameters())), Wrappers(group)

    def is_left(leaf: Tensor) -> bool:
        # A checkpoint is valid unless the gradients were asked for by autograd.grad or by inputs=.
        if hasattr(leaf, "main_grad") and not torch.autograd._is_checkpoint_valid():
            _must_be_replicated(getattr(leaf, "allreduce", True))
            return False
        return id(leaf) in own or wrappers.is_left(leaf)

    return Region(group, is_left)


def _must_be_replicated(is_replicated: bool) -> None:
    if not is_replicated:
        raise context.refusal(_RULE, "with --cp, a parallel expert's gradient is whole only once DDP has reduced it.")


def average_unreduced(block: Any, group: Any) -> None:
    """Megatron's DDP takes that mean along with the data-parallel one. A script without it knows of no peers."""
    for parameter in block.parameters():
        if not parameter.requires_grad or hasattr(parameter, "_is_averaged"):
            continue
        is_reduced, is_replicated = hasattr(parameter, "main_grad"), getattr(parameter, "allreduce", True)
        mesh = None if is_reduced else getattr(parameter, "device_mesh", None)
        if mesh is not None:  # FSDP reduces over it, and calls no hook
            if not set(dist.get_process_group_ranks(group)) <= set(mesh.mesh.flatten().tolist()):
                raise context.refusal(_RULE, f"FSDP's mesh {_LEAVES_OUT} Build it from {_WITH_PEERS}.")
        elif not (is_reduced or is_replicated):
            raise context.refusal(
                _RULE, "with --cp, expert parallelism needs Megatron's DistributedDataParallel around the model."
            )
        elif group.size() > 1:
            _average_first(parameter, group, is_reduced)
        parameter._is_averaged = True


def _average_first(parameter: Tensor, group: Any, is_reduced: bool) -> None:
    is_replicated = getattr(parameter, "allreduce", True)

    def average(gradient: Tensor | None) -> Tensor | None:
        is_hooked = any(getattr(hook, "__module__", "") != __name__ for hook in hooks.values())
        if gradient is None or (is_reduced and not is_hooked):
            return gradient
        _must_be_replicated(is_replicated)
        return _mean(gradient, group)

    parameter.register_hook(average)
    hooks = parameter._backward_hooks
    for key in list(hooks)[:-1]:  # torch calls them in the order of insertion, which move_to_end does not change
        hooks[key] = hooks.pop(key)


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
