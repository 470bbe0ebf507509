"""Where gloo takes a call that NCCL takes, and does something else. These wrap the methods of ``ProcessGroup``."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch.collectives import finished

_running: list[tuple[Any, list[range]]] = []  # each collective that may not have ended, with the memory that it uses


def _memory_of(arguments: Any) -> list[range]:
    tensors = [value for value in tree_leaves(arguments) if type(value) is Tensor and not value.is_sparse]
    return [range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]


def wait_for_collectives() -> None:
    while _running:
        _running.pop(0)[0].wait()


def in_stream_order(original: Function) -> Function:
    """NCCL runs a group's collectives one after the other, and gloo two at a time."""

    @wraps(original)
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        is_async = all(getattr(value, "asyncOp", True) for value in (*args, *kwargs.values()))
        if not (is_async or _running):
            return original(group, *args, **kwargs)
        own = _memory_of(args)
        for work, spans in _running:
            if any(one.start < other.stop and other.start < one.stop for one in own for other in spans):
                work.wait()
        _running[:] = [entry for entry in _running if not entry[0].is_completed()]
        work = original(group, *args, **kwargs)
        if is_async and work is not None:
            try:
                work.get_future()
            except RuntimeError:  # as for a reduce-scatter, where each wait writes the result again
                work.wait()
                return finished(tree_leaves(args[0]))
            _running.append((work, own))
        return work

    return collective


def send_own_tensor(original: Function) -> Function:
    """A pipeline frees an activation by setting its ``.data``, while gloo may still be reading it."""

    @wraps(original)
    def send(group: Any, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        return original(group, [tensor.detach() for tensor in tensors], *args, **kwargs)

    return send


def any_shape(original: Function) -> Function:
    """NCCL takes the parts stacked, or joined, and scalars."""

    @wraps(original)
    def collective(group: Any, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(output) is Tensor and output.is_contiguous():
            output, input = output.detach().view(-1), input.detach().reshape(-1)
        return original(group, output, input, *args, **kwargs)

    return collective


def _is_dense(tensor: Tensor) -> bool:
    return bool(tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous())


def no_gaps(original: Function) -> Function:
    @wraps(original)
    def collective(group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tree_leaves(tensors):
            if type(tensor) is Tensor and not tensor.is_sparse and not _is_dense(tensor):
                cause = "a broadcast takes no view with gaps, such as a column. Give it a contiguous copy."
                raise context.refusal("device-cpu.gaps", cause)
        return original(group, tensors, *args, **kwargs)

    return collective


def lists_of_any_sizes(original: Function) -> Function:
    @wraps(original)
    def alltoall(group: Any, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        sent = torch.cat([part.detach().reshape(-1) for part in inputs])
        sizes = [part.numel() for part in outputs]
        received = sent.new_empty(sum(sizes))
        group.alltoall_base(received, sent, sizes, [part.numel() for part in inputs]).wait()
        for output, part in zip(outputs, received.split(sizes), strict=True):
            output.detach().copy_(part.view(output.shape))
        return finished(outputs)

    return alltoall
