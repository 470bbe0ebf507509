"""Finds the sequence dimension of tensors, and walks the arguments and results of a layer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from autopatch.base.types import Function


class Tokens(NamedTuple):
    """The batch size and the sequence length of a layer's input."""

    batch: int
    length: int

    def dim_of(self, tensor: Tensor) -> int | None:
        """Returns the tensor's sequence dimension, or None if it has none.

        That dimension must follow one of the batch size or of 1, since ``head_dim`` or the hidden size could equal the
        sequence length. Failing that, it may be the first dimension of a vector or a matrix.
        """
        shape = tensor.shape
        for dim in range(1, len(shape)):
            if shape[dim] == self.length and shape[dim - 1] in (self.batch, 1):
                return dim
        return 0 if 1 <= len(shape) <= 2 and shape[0] == self.length != self.batch else None

    def is_flat(self, tensor: Tensor) -> bool:
        """Says whether the tensor is [batch * seq, n], as a router's logits are."""
        return self.batch > 1 and tensor.dim() == 2 and len(tensor) == self.batch * self.length


def is_for_attention(name: str) -> bool:
    """Says whether the argument of this name is never sharded: only attention reads it, or it is another sequence's."""
    is_mask = name == "mask" or name.endswith(("attention_mask", "causal_mask"))
    return is_mask or name.startswith(("encoder_", "cross_", "cu_seq", "position_bias"))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies ``function`` to each tensor in nested tuples, lists and dicts.

    A container in which nothing changes stays the same object, as layers may share state through it.
    """
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, tuple | list | dict):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [map_tensors(function, item) for item in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        result = copy(value)
        for name, item in zip(value, new, strict=True):
            result[name] = item  # a ModelOutput refuses update()
        return result
    return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)


class Arguments(NamedTuple):
    """The arguments of one call of a module, all by name."""

    values: dict[str, Any]
    positional: int  # how many of them were passed by position

    @classmethod
    def of(cls, forward: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Names the arguments by the signature of the unbound ``forward``.

        Its first parameter after ``self`` comes first, even if that was passed by name.
        """
        names = _parameters(forward)
        values = {names[index] if index < len(names) else f"#{index}": value for index, value in enumerate(args)}
        if not args and names and names[0] in kwargs:
            values[names[0]] = None
        return cls({**values, **kwargs}, len(args))

    @property
    def first(self) -> Any:
        return next(iter(self.values.values()), None)

    def edited(self, edit: Callable[[str, Any], Any]) -> Arguments:
        return self._replace(values={name: edit(name, value) for name, value in self.values.items()})

    def with_first(self, value: Any) -> Arguments:
        return self._replace(values={**self.values, next(iter(self.values)): value})

    def pass_to(self, function: Function) -> Any:
        """Calls ``function`` with these arguments, each by position or by name as it came."""
        items = list(self.values.items())
        return function(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))


@lru_cache(maxsize=1024)
def _parameters(forward: Function) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
