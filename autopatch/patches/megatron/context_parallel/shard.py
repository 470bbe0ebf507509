"""Says which part of the sequence the running code has, in a block's forward pass and in its recomputation."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from autopatch.base.types import Function
from autopatch.parallel.gradients import Region
from autopatch.parallel.split import Split
from autopatch.patches import compiling
from autopatch.patches.arguments import editing
from autopatch.patches.megatron.context_parallel.layout import Layout


@dataclass(frozen=True)
class Shard:
    """This rank's part of the sequence, in one forward pass of a block."""

    tower: str  # the block's name, for messages
    split: Split  # of the block's input, which sequence parallelism may have cut already
    layout: Layout  # of the tokens that attention sees
    packed: Any  # the script's packed_seq_params
    region: Region  # averages the gradients of the outside tensors that the block reads


class Gathered(NamedTuple):
    """The state inside a part of the block that runs on the whole sequence."""

    shard: Shard  # what the code around that part has
    has_gradients: bool  # whether they were enabled as the part began


_current: ContextVar[Shard | Gathered | None] = ContextVar("shard", default=None)
_has_split = False  # whether a block of this process has ever run on a shard


def current() -> Shard | None:
    """Returns the shard that the running code has, or None if it has the whole sequence."""
    return state if isinstance(state := _current.get(), Shard) else None


def around() -> Shard | None:
    """In a part that runs whole, returns the shard that its submodules may go back to."""
    state = _current.get()
    # Code that has turned gradients off may be a checkpoint of the script's own, whose second run would be whole.
    return state.shard if isinstance(state, Gathered) and torch.is_grad_enabled() >= state.has_gradients else None


@contextmanager
def working_on(state: Shard | Gathered | None) -> Iterator[None]:
    global _has_split
    _has_split = _has_split or state is not None
    token = _current.set(state)
    try:
        yield
    finally:
        _current.reset(token)


def also_in_recompute(original: Function) -> Function:
    """Wraps a checkpoint function, so that recomputation in backward sees the shard that the forward pass saw."""
    return editing(original, function=_in_this_state, run_function=_in_this_state)


def also_in_torch_recompute(original: Function) -> Function:
    """Does that for ``torch.utils.checkpoint.checkpoint``, and leaves its calls outside Megatron's blocks alone."""

    @wraps(original)
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        if not _has_split:
            return original(*args, **kwargs)
        return with_state(*args, **kwargs)

    @compiling.outside_graphs  # a graph does not see the state
    def with_state(*args: Any, **kwargs: Any) -> Any:
        if _current.get() is None:
            return original(*args, **kwargs)
        if args or "function" in kwargs:
            function, *inputs = args or [kwargs.pop("function")]
            return original(_in_this_state(compiling.as_now(function)), *inputs, **kwargs)
        return lambda function: original(**kwargs)(_in_this_state(function))  # from torch 2.14 on, it decorates

    return checkpoint


def _in_this_state(function: Function) -> Function:
    state, shard, has_run = _current.get(), current() or around(), False
    if shard is None:
        return working_on(None)(function)

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        is_recomputation, has_run = has_run, True
        with working_on(shard if state is shard else Gathered(shard, torch.is_grad_enabled())):
            if not is_recomputation:
                return function(*args, **kwargs)
            # The inputs are now detached leaves, and the graph outside will take their gradients.
            with shard.region.part(_tensors((args, kwargs))) as close:
                output = function(*args, **kwargs)
                for tensor in _tensors(output):
                    close(tensor)
            return output

    return run


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
