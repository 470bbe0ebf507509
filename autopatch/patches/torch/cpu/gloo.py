"""Wraps the methods of ``ProcessGroup`` where gloo behaves differently from NCCL."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import wraps
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch.collectives import completed_work

_pending: list[tuple[dist.Work, list[range]]] = []  # async collectives, each with the addresses of its tensors


def _address_ranges(arguments: Any) -> list[range]:
    tensors = [value for value in tree_leaves(arguments) if type(value) is Tensor and not value.is_sparse]
    return [range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]


def wait_for_collectives() -> None:
    while _pending:
        _pending.pop(0)[0].wait()


def in_stream_order(original: Function) -> Function:
    """Makes a collective wait for earlier async ones that use the same memory.

    NCCL runs a group's collectives in order, while gloo runs two at a time.
    """

    @wraps(original)
    def collective(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        is_async = all(getattr(value, "asyncOp", True) for value in (*args, *kwargs.values()))
        if not (is_async or _pending):
            return original(group, *args, **kwargs)
        memory = _address_ranges(args)
        for work, spans in _pending:
            if any(one.start < other.stop and other.start < one.stop for one in memory for other in spans):
                work.wait()
        _pending[:] = [entry for entry in _pending if not entry[0].is_completed()]
        work = original(group, *args, **kwargs)
        if is_async and work is not None:
            try:
                work.get_future()
            except RuntimeError:  # as for a reduce-scatter, where each wait writes the result again
                work.wait()
                return completed_work(tree_leaves(args[0]))
            _pending.append((work, memory))
        return work

    return collective


class _Send(dist.Work):
    """A send that goes out even if its handle is dropped, as under NCCL. gloo would cancel it."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__()
        self._work = work

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return self.is_completed() or self._work.wait(*args, **kwargs)  # a second wait of gloo's would never return

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def __del__(self) -> None:
        # gloo marks a send as complete only in wait.
        if not (self.is_completed() or sys.is_finalizing()):
            with suppress(RuntimeError):  # newer Pythons start no thread from an exit handler
                Thread(target=self._work.wait, daemon=True).start()


def send_own_tensor(original: Function) -> Function:
    """Sends detached aliases, since a pipeline may reset an activation's ``.data`` while gloo is still reading it."""

    @wraps(original)
    def send(group: dist.ProcessGroup, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        work = original(group, [tensor.detach() for tensor in tensors], *args, **kwargs)
        return None if work is None else _Send(work)

    return send


def any_shape(original: Function) -> Function:
    """Flattens the tensors of an all-gather or reduce-scatter: NCCL takes stacked parts and scalars, and gloo not."""

    @wraps(original)
    def collective(group: dist.ProcessGroup, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(output) is Tensor and output.is_contiguous():
            output, input = output.detach().view(-1), input.detach().reshape(-1)
        return original(group, output, input, *args, **kwargs)

    return collective


def _is_dense(tensor: Tensor) -> bool:
    return bool(tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous())


def no_gaps(original: Function) -> Function:
    """Makes ``broadcast`` refuse a non-dense view, as NCCL does. gloo would overwrite the memory in its gaps."""

    @wraps(original)
    def collective(group: dist.ProcessGroup, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tree_leaves(tensors):
            if type(tensor) is Tensor and not tensor.is_sparse and not _is_dense(tensor):
                cause = "a broadcast takes no view with gaps, such as a column. Give it a contiguous copy."
                raise context.refusal("device-cpu.gaps", cause)
        return original(group, tensors, *args, **kwargs)

    return collective


def lists_of_any_sizes(original: Function) -> Function:
    """Runs an all-to-all of tensor lists as one flat all-to-all, since gloo cannot exchange lists of unequal sizes."""

    @wraps(original)
    def alltoall(
        group: dist.ProcessGroup, outputs: list[Tensor], inputs: list[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        sent = torch.cat([part.detach().reshape(-1) for part in inputs])
        sizes = [part.numel() for part in outputs]
        received = sent.new_empty(sum(sizes))
        group.alltoall_base(received, sent, sizes, [part.numel() for part in inputs]).wait()
        for output, part in zip(outputs, received.split(sizes), strict=True):
            output.detach().copy_(part.view(output.shape))
        return completed_work(outputs)

    return alltoall
