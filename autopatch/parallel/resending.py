"""Keeps one copy of attention's output for backward, where an all-to-all would make two.

Attention saves its output, and the projection after it saves its input. Unsplit, those are one tensor. With an
all-to-all between them they are two, so the first is let go, and backward has the second sent back in its place.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from autopatch.kernels.gradients import TensorFunction
from autopatch.kernels.loss import saving
from autopatch.kernels.memory import graph
from autopatch.kernels.memory.values import Rebuilt
from autopatch.parallel.split import Transfer


def is_worthwhile(output: Tensor) -> bool:
    """Says whether the output stays in memory until backward, which it does not under activation checkpointing."""
    if not (graph.IS_READABLE and output.requires_grad) or torch._C._current_graph_task_id() != -1:
        return False
    # Other hooks do not count: a profiler may have set them on one rank alone, and all ranks must agree.
    return getattr(saving.pack_hook(), "__module__", None) != "torch.utils.checkpoint"


def transfer(there: Transfer, back: Transfer, output: Tensor, first_node: int) -> Tensor:
    """Returns ``there(output)``, and frees ``output`` in the autograd nodes from the number ``first_node`` on.

    ``back`` must be both the inverse and the adjoint of ``there``.
    """
    returned, storage = _Returned(output), output.untyped_storage()
    if output.nbytes == storage.nbytes():
        for slots in graph.since(first_node, [output]).values():
            for slot in slots.values():
                if (saved := slot.tensor).untyped_storage() is storage and saved.dtype == output.dtype:
                    view = partial(returned.view, saved.shape, saved.stride(), saved.storage_offset())
                    slot.replace_by(Rebuilt("resent", view))
    # Only the nodes that need it hold ``returned``, so it is freed as soon as they have run.
    return _Transfer.apply(output, there, back, weakref.ref(returned))


class _Returned:
    """Attention's output, from the time that backward has sent it back."""

    def __init__(self, output: Tensor) -> None:
        self._strides = output.stride()

    def set(self, tensor: Tensor) -> None:
        sizes = zip(tensor.shape, tensor.stride(), self._strides, strict=True)
        is_as_it_was = not tensor.storage_offset() and all(size == 1 or now == then for size, now, then in sizes)
        self._tensor = tensor if is_as_it_was else tensor.new_empty_strided(tensor.shape, self._strides).copy_(tensor)

    def view(self, *layout: Any) -> Tensor:
        return self._tensor.as_strided(*layout)


class _Transfer(TensorFunction):
    @staticmethod
    def forward(ctx: Any, output: Tensor, there: Transfer, back: Transfer, returned: weakref.ref[_Returned]) -> Tensor:
        (result,) = there(output)
        ctx.save_for_backward(result)
        ctx.back, ctx.returned = back, returned
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (output,) = ctx.back(*ctx.saved_tensors)
        if (returned := ctx.returned()) is not None:
            returned.set(output)
        return *ctx.back(gradient), None, None, None
