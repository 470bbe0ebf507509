"""Keeps KV caches away from layers that run on a shard, since such a cache would hold only one rank's tokens."""

from __future__ import annotations

from typing import Any

from autopatch.patches import context
from autopatch.patches.transformers.context_parallel import RULE
from autopatch.patches.transformers.parts import is_cache

_MARK = "_autopatch_unfilled"


def is_given(values: dict[str, Any]) -> bool:
    """Says whether a call's arguments hold a cache. transformers 4 also takes one as a tuple of tensors."""
    return values.get("past_key_values") is not None or any(map(is_cache, values.values()))


def left_out(value: Any) -> Any:
    """Returns None in place of a cache, and marks that cache as unfilled. Any other value passes through."""
    if not is_cache(value):
        return value
    vars(value)[_MARK] = True
    return None


def refuse_unfilled(values: dict[str, Any]) -> None:
    """Raises if a call's arguments hold a cache that an earlier, split call has left empty."""
    if any(is_cache(value) and _MARK in vars(value) for value in values.values()):
        cause = "this cache is empty, as the call that made it was split. Give that call use_cache=True."
        raise context.refusal(RULE, cause)


def is_filled(value: Any) -> bool:
    return is_cache(value) and any(getattr(layer, "is_initialized", False) for layer in getattr(value, "layers", ()))
