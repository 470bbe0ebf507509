"""Averages gradients over the context-parallel group, since inside a block each rank has only its own tokens'."""

from __future__ import annotations

import weakref
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.base.types import Function
from autopatch.parallel.gradients import Region, mark_averaged
from autopatch.parallel.split import Collective, summed
from autopatch.patches import context
from autopatch.patches.megatron.context_parallel import groups
from autopatch.patches.torch.averaging import Wrappers

_RULE = "context-parallel-megatron.gradients"
_LEAVES_OUT = "leaves out the ranks that share a sequence."
_DP_CP_GROUP = "get_data_parallel_group(with_context_parallel=True)"


def _mean(gradient: Tensor, group: dist.ProcessGroup) -> Tensor:
    return summed(gradient, group) / group.size()


def shared(tensor: Any, group: dist.ProcessGroup) -> Any:
    """Returns an input that every rank reads whole, such as a learned bias, with its gradient averaged in backward."""
    if isinstance(tensor, tuple):
        return tuple(shared(item, group) for item in tensor)
    if not getattr(tensor, "requires_grad", False):
        return tensor
    outputs = Collective.apply(lambda whole: (whole.view_as(whole),), lambda x: (_mean(x, group),), tensor)
    return mark_averaged(outputs[0])


def region_of(block: Any, group: dist.ProcessGroup) -> Region:
    """Returns a ``Region`` that averages the gradients of the outside tensors that the block reads.

    The block's own parameters are left to ``average_unreduced``, whose hooks also see a fused layer's backward.
    """
    block_parameters, wrappers = set(map(id, block.parameters())), Wrappers(group)
    return Region(group, lambda leaf: id(leaf) in block_parameters or wrappers.is_averaged_elsewhere(leaf))


def average_unreduced(block: Any, group: dist.ProcessGroup) -> None:
    """Hooks the block's parameters to average their gradients over the group, unless DDP or FSDP does that."""
    ranks = frozenset(dist.get_process_group_ranks(group))
    for parameter in block.parameters():
        if not parameter.requires_grad or ranks in (done := getattr(parameter, "_averaged_over", ())):
            continue
        is_reduced, is_replicated = hasattr(parameter, "main_grad"), getattr(parameter, "allreduce", True)
        mesh = None if is_reduced else getattr(parameter, "device_mesh", None)
        if mesh is not None:  # FSDP reduces over it, and calls no hook
            if not ranks <= set(mesh.mesh.flatten().tolist()):
                raise context.refusal(_RULE, f"FSDP's mesh {_LEAVES_OUT} Build it from {_DP_CP_GROUP}.")
        elif not (is_reduced or is_replicated):
            raise context.refusal(
                _RULE, "with --cp, expert parallelism needs Megatron's DistributedDataParallel around the model."
            )
        elif group.size() > 1:
            _register_averaging_hook(parameter, group, is_reduced)
        parameter._averaged_over = (*done, ranks)


def _register_averaging_hook(parameter: Tensor, group: dist.ProcessGroup, is_reduced: bool) -> None:
    """Averages the gradient before any other hook sees it. If DDP reduces it and there is no other hook, it is left."""
    is_replicated = getattr(parameter, "allreduce", True)
    reference = weakref.ref(parameter)

    def average(gradient: Tensor | None) -> Tensor | None:
        is_left_to_ddp = is_reduced and not _is_hooked(reference())
        if gradient is None or (is_left_to_ddp and _reaches_ddp(reference())):
            return gradient
        if is_left_to_ddp and hasattr(reference(), "_is_compiled"):  # see ``ordering``
            raise context.refusal(_RULE, "with --cp, a compiled model in Megatron's DDP needs a plain backward().")
        if not is_replicated:
            raise context.refusal(
                _RULE, "with --cp, a parallel expert's gradient is whole only once DDP has reduced it."
            )
        return _mean(gradient, group)

    parameter.register_hook(average)
    hooks: dict[int, Any] = parameter._backward_hooks  # type: ignore[assignment]  # not None once a hook is there
    for key in list(hooks)[:-1]:  # torch calls them in the order of insertion, which move_to_end does not change
        hooks[key] = hooks.pop(key)


def _is_hooked(parameter: Any) -> bool:
    return any(getattr(hook, "__module__", "") != __name__ for hook in parameter._backward_hooks.values())


def averaged_on_arrival(compiled_block: Any) -> tuple[Tensor, ...]:
    """Returns the parameters whose hook will all-reduce their gradient in a plain backward pass."""
    parameters = [x for x in compiled_block.parameters() if x.requires_grad and x._backward_hooks]
    for parameter in parameters:
        parameter._is_compiled = True
    return tuple(x for x in parameters if not hasattr(x, "main_grad") or _is_hooked(x))


def _reaches_ddp(parameter: Any) -> bool:
    """Says whether this backward pass is a plain one. ``autograd.grad`` and ``backward(inputs=...)`` bypass DDP."""
    try:
        torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:  # which torch raises for a leaf whose gradient autograd.grad returns
        return False
    return bool(torch.autograd._is_checkpoint_valid())


def require_dp_cp_group(original: Function) -> Function:
    """Makes Megatron's DDP raise if its group leaves out ranks of the context-parallel group."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        cp_groups, group = groups.current(), getattr(self, "dp_cp_group", None)  # in 0.12 a script cannot choose it
        if (
            cp_groups
            and cp_groups.are_hidden
            and group
            and not cp_groups.ranks <= set(dist.get_process_group_ranks(group))
        ):
            raise context.refusal(
                _RULE, f"DistributedDataParallel's group {_LEAVES_OUT} Set pg_collection.dp_cp to {_DP_CP_GROUP}."
            )

    return __init__


def refuse_unreduced_steps(original: Function) -> Function:
    """Makes ``optimizer.step`` raise if a backward pass has run and DDP has not reduced its gradients."""

    @wraps(original)
    def get_megatron_optimizer(config: Any, model_chunks: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core.distributed import DistributedDataParallel

        optimizer, cp_groups = original(config, model_chunks, *args, **kwargs), groups.current()
        if cp_groups and cp_groups.are_hidden:
            unreduced: set[int] = set()
            for chunk_index, chunk in enumerate(model_chunks):
                if isinstance(chunk, DistributedDataParallel):
                    _track_unreduced(chunk, chunk_index, unreduced)
            optimizer.step = partial(_step, optimizer.step, unreduced)
        return optimizer

    return get_megatron_optimizer


def _track_unreduced(chunk: Any, chunk_index: int, unreduced: set[int]) -> None:
    finish = chunk.finish_grad_sync

    def finish_grad_sync(*args: Any, **kwargs: Any) -> Any:
        unreduced.discard(chunk_index)
        return finish(*args, **kwargs)

    chunk.finish_grad_sync = finish_grad_sync
    for parameter in chunk.params_with_grad:
        parameter.register_hook(lambda _gradient: unreduced.add(chunk_index))


def _step(step: Function, unreduced: set[int], *args: Any, **kwargs: Any) -> Any:
    if unreduced:
        raise context.refusal(
            "context-parallel-megatron.optimizer",
            "the optimizer steps before the gradients are reduced, and with --cp each rank has only those of its own "
            "tokens. Set config.finalize_model_grads_func = finalize_model_grads.",
        )
    return step(*args, **kwargs)
