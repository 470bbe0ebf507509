"""Runs a function in a checkpoint, whole or on tiles of tokens, so that only its input is saved for backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from autopatch.kernels.gradients import TensorFunction

_Function = Callable[[Tensor, int, bool], Any]  # takes a tile, its index, and whether this is a recomputation


class _Save(TensorFunction):
    """Only saves a tensor. Backward never reaches this node."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.clone()


class _Trigger(TensorFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x.new_empty(0))
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        _ = ctx.saved_tensors
        return grad_output


def to_the_end(output: Any) -> Any:
    """Returns a checkpointed function's output, such that backward begins by recomputing all of that function.

    Otherwise torch begins at the first saved tensor that it needs, in the midst of some submodule's backward, and
    stops at the last that was saved.
    """
    if isinstance(output, Tensor):
        return _Trigger.apply(output)
    return type(output)([to_the_end(output[0]), *output[1:]]) if type(output) in (tuple, list) and output else output


class Checkpoint:
    """The checkpoint of one call, which saves the input once, before any tile runs.

    So an enclosing checkpoint can end its recomputation there, and ``recipes`` and ``offload`` find the input in the
    graph behind ``handle``. ``state`` is entered around each recomputation.
    """

    def __init__(self, x: Tensor, state: AbstractContextManager[None], *, may_overwrite: bool = False) -> None:
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        self.handle = _Save.apply(anchor, x.clone() if may_overwrite else x)
        self.overwrites = False  # whether forward has changed its input in place
        self.has_copy, self._state = may_overwrite, state
        self._unpacked: Tensor | None = None

    def run(self, function: _Function, x: Tensor, tiles: int, dim: int, **options: Any) -> list[Any]:
        """Returns the result of ``function`` for each of up to ``tiles`` pieces of ``x``. ``options`` are torch's."""
        version, outputs = x._version, []
        marker = x.new_empty(0)  # tells the checkpoint whose generator and autocast state to restore
        options.update(use_reentrant=False, context_fn=lambda: (nullcontext(), self._state))
        for index, tile in enumerate(split(x, tiles, dim)):
            run = partial(self._run_tile, function, [tile], index, partial(split, tiles=tiles, dim=dim))
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):  # hides the marker
                outputs.append(torch.utils.checkpoint.checkpoint(run, marker, **options))
        self.overwrites = x._version != version
        return outputs

    def _run_tile(
        self,
        function: _Function,
        first: list[Tensor],
        index: int,
        cut: Callable[[Tensor], Sequence[Tensor]],
        _marker: Tensor,
    ) -> Any:
        if first:
            return function(first.pop(), index, False)
        if self._unpacked is None:  # an enclosing checkpoint gives it out only once
            (self._unpacked,) = self.handle.grad_fn.saved_tensors  # type: ignore[union-attr]
        assert self._unpacked is not None
        return function(self._unpacked.clone() if self.overwrites else cut(self._unpacked)[index], index, True)


def split(x: Tensor, tiles: int, dim: int) -> Sequence[Tensor]:
    return x.chunk(tiles, dim) if tiles > 1 else [x]


def join(outputs: Sequence[Any], dim: int) -> Any:
    """Joins the tiles' outputs. Of a tuple, only the first item depends on the tokens."""
    if len(outputs) == 1:
        return outputs[0]
    if isinstance(outputs[0], Tensor):
        return torch.cat(list(outputs), dim)
    return torch.cat([output[0] for output in outputs], dim), *outputs[0][1:]
