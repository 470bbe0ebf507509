"""Makes a checkpoint's recomputation see its inputs sharded if the forward pass did.

A per-token function runs on the shard of a ``Whole`` only until some code gathers it. Were an input gathered between
the two runs, they would save other tensors and draw other dropout masks. So the checkpoint keeps a twin of each input,
which no code reads, and each run gets a twin of that. The checkpoint then also keeps no more than the shard.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches import whole
from autopatch.patches.transformers.context_parallel.tokens import map_tensors


def _twin(tensor: Tensor) -> Tensor:
    if not (isinstance(tensor, whole.Whole) and tensor.is_pending):
        return tensor
    if tensor.sharding is None:
        return whole.gathered(tensor)
    return whole.joined(whole.shard_of(tensor, *tensor.sharding), *tensor.sharding, is_wary=tensor.memory.is_wary)


def _twins(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def of(value: Any) -> Any:  # a list or a dict may be shared, and must not be copied
        return map_tensors(_twin, value) if isinstance(value, Tensor | tuple) else value

    return tuple(map(of, args)), {name: of(value) for name, value in kwargs.items()}


def checkpointed(checkpoint: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls ``checkpoint(function, *args, **kwargs)``. transformers binds some inputs to ``function`` by name."""
    bound: dict[str, Any] = {}
    if type(function) is partial:
        function, bound = partial(function.func, *function.args), _twins((), function.keywords)[1]

    def on_twins(*given: Any, **named: Any) -> Any:
        given, named = _twins(given, {**bound, **named})
        return function(*given, **named)

    args, kwargs = _twins(args, kwargs)
    return checkpoint(on_twins, *args, **kwargs)
