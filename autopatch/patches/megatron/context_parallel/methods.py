"""Reads the size of each layer's ring from Megatron's ``cp_comm_type``."""

from __future__ import annotations

import inspect
import math
from functools import wraps
from typing import Any

from autopatch.base.types import Function

_HIERARCHICAL = "a2a+p2p"
# With all_gather too, every rank gets all keys and values, and the queries stay. The ring does it a block at a time.
_RINGS = ("p2p", "all_gather", "allgather")  # Megatron's help and its config differ on the last


class _FromOne(list[Any]):
    """The methods of all layers, by layer number. A layer of multi-token prediction may come after the last."""

    def __getitem__(self, number: Any) -> Any:
        return super().__getitem__(min(number, len(self)) - 1)


def asked_ring_size(module: Any, ranks: int) -> int:
    """Returns the ring's size that an attention layer's config asks for: 1 for Ulysses, and 0 if it names no method."""
    method = given = module.config.cp_comm_type
    if isinstance(given, (list, tuple)):
        if len(given) != module.config.num_layers:
            raise ValueError(f"cp_comm_type has {len(given)} entries, and there are {module.config.num_layers} layers")
        method = _FromOne(given)[module.layer_number]
    if method is None:
        return 0
    if method == _HIERARCHICAL:
        return _outer_size(module.config, ranks)
    if method not in ("a2a", *_RINGS):
        raise ValueError(f"cp_comm_type={method!r} is unknown. Choose from a2a, p2p, {_HIERARCHICAL}, all_gather")
    return ranks if method in _RINGS else 1


def _outer_size(config: Any, ranks: int) -> int:
    from megatron.core import parallel_state

    groups = parallel_state._HIERARCHICAL_CONTEXT_PARALLEL_GROUPS or ()
    sizes = config.hierarchical_context_parallel_sizes or [group.size() for group in groups]
    if not sizes:  # the automatic choice is also a ring around Ulysses
        return 0
    if len(sizes) != 2 or min(sizes) < 1 or math.prod(sizes) % ranks:
        raise ValueError(
            f"cp_comm_type={_HIERARCHICAL!r} needs hierarchical_context_parallel_sizes to be two numbers whose product "
            f"is the context-parallel size, {ranks}, and it is {list(sizes)}"
        )
    return ranks // math.gcd(sizes[0], ranks)  # a tower may have fewer ranks


def with_an_entry_for_the_last_layer(original: Function) -> Function:
    """Wraps a layer's constructor, which indexes a list of methods by a layer number that starts at 1."""
    signature = inspect.signature(original)

    @wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        config = signature.bind_partial(*args, **kwargs).arguments.get("config")
        if config is None or not isinstance(given := config.cp_comm_type, list):
            return original(*args, **kwargs)  # type: ignore[no-any-return]
        config.cp_comm_type = _FromOne(given)
        try:
            return original(*args, **kwargs)  # type: ignore[no-any-return]
        finally:
            config.cp_comm_type = given

    return __init__
