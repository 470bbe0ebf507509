"""Makes the arguments for a run of a module on other tokens: its shard, or the few tokens of a dry run.

A dict that layers share, as for keys and values, always holds tensors with the whole sequence's shape. A module that
runs on other tokens gets a copy of it, and what it stores there is joined and written back. So split and unsplit
modules can read each other's entries.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from copy import copy
from typing import Any

from torch import Tensor

from autopatch.patches import whole
from autopatch.patches.transformers.context_parallel.tokens import (
    Arguments,
    Tokens,
    is_for_attention,
    map_tensors,
    tensors_in,
)

Mapping = MutableMapping[Any, Any]


def shared_dicts(arguments: Arguments) -> dict[str, Mapping]:
    values = arguments.values.items()
    return {name: x for name, x in values if isinstance(x, MutableMapping) and not is_for_attention(name)}


def _dim_of_entry(tokens: Tokens, tensor: Tensor) -> int | None:
    """Keys are [batch, heads, seq, head_dim], whose sequence dimension only the module that stored them knows."""
    sharding = tensor.sharding if isinstance(tensor, whole.Whole) else None
    return sharding[1] if sharding and tensor.size(sharding[1]) == tokens.length else tokens.dim_of(tensor)


def sequence_dims(name: str, value: Any, tokens: Tokens) -> Iterator[tuple[Tensor, int | None]]:
    """Yields each tensor in an argument, with the dimension along which it is cut, or None."""
    for tensor in tensors_in(value):
        if is_for_attention(name):
            yield tensor, None
        else:
            yield tensor, _dim_of_entry(tokens, tensor) if isinstance(value, MutableMapping) else tokens.dim_of(tensor)


class Copies:
    """A call's arguments, with ``cut(tensor, dim)`` applied to each tensor, and ``keep`` to those for attention."""

    def __init__(
        self,
        arguments: Arguments,
        tokens: Tokens,
        cut: Callable[[Tensor, int | None], Tensor],
        keep: Callable[[Tensor], Tensor],
    ) -> None:
        self._dicts: list[tuple[Mapping, Mapping, dict[Any, Any]]] = []  # the original, its copy, and the copy's items
        self._lists: list[tuple[list[Any], list[Any]]] = []

        def copied(name: str, value: Any) -> Any:
            if is_for_attention(name):
                return map_tensors(keep, value)
            if isinstance(value, MutableMapping):
                result = copy(value)
                for key, item in value.items():
                    result[key] = map_tensors(lambda x: cut(x, _dim_of_entry(tokens, x)), item)
                self._dicts.append((value, result, dict(result)))
                return result
            value = map_tensors(lambda x: cut(x, tokens.dim_of(x)), value)
            if isinstance(value, list):
                self._lists.append((value, value := copy(value)))
            return value

        self.arguments = arguments.edited(copied)

    def has_changed_a_list(self) -> bool:
        return any(list(map(id, before)) != list(map(id, after)) for before, after in self._lists)

    def _changes(self) -> list[tuple[Mapping, Any, Any]]:
        return [
            (original, key, item)
            for original, after, before in self._dicts
            for key, item in after.items()
            if key not in before or before[key] is not item
        ]

    def stored(self) -> list[Tensor]:
        """Returns the tensors that the module has put into its dicts."""
        return list(tensors_in([item for _, _, item in self._changes()]))

    def write_back(self, join: Callable[[Tensor], Tensor]) -> None:
        """Makes the module's changes in the original dicts, with ``join`` applied to each of ``stored()`` in turn."""
        for original, key, item in self._changes():
            original[key] = map_tensors(join, item)
        for original, after, before in self._dicts:
            for key in before.keys() - after.keys():
                del original[key]
