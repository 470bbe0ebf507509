"""Stores shadows: for each element of a tensor, an int64 with one bit for each token that it may depend on.

Shadows are kept per storage, so views, and writes through views, need no propagation rules.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# The sequence lengths to trace with. They are primes, so a size that one divides is taken for a token dimension.
LENGTHS = (13, 17, 19, 23, 29, 31, 37, 41)
TOKENS = (1 << LENGTHS[-1]) - 1  # the bits for tokens; the higher ones are the flags below
POSITIONAL = 1 << 41  # the element depends on a token's position, or on the sequence length
UNWRITTEN = 1 << 42  # the element is uninitialised: no traced operator has written it
ROW_INDEX = 1 << 43  # the element is the index of a token's row, which is safe only for indexing
ONE_DRAW = 1 << 44  # the element comes from one random draw that all tokens share
ARANGES = tuple(1 << bit for bit in range(45, 63))  # the element comes from arange; one bit for each line that calls it
MIXES = "it mixes tokens outside the attention interface"


class NotPerToken(BaseException):
    """Says why code could not be proved to treat each token independently.

    It is a BaseException, so that an ``except Exception`` in the traced code cannot catch it.
    """


def scalar(bits: int = 0) -> Tensor:
    return torch.tensor(bits, device="cpu")


def union_along(shadow: Tensor, dims: Iterable[int] | None = None) -> Tensor:
    """Returns the bitwise OR along ``dims``, or along all dimensions, and keeps them with a size of 1."""
    axes = None if dims is None or not shadow.dim() else tuple(dims)
    return torch.from_numpy(np.asarray(np.bitwise_or.reduce(shadow.numpy(), axis=axes, keepdims=True)))


def union(shadow: Tensor) -> int:
    return int(union_along(shadow))


def of_tokens(shape: Sequence[int], dim: int) -> Tensor:
    """Returns the shadow in which each token along ``dim`` depends on itself alone."""
    return (1 << torch.arange(shape[dim], device="cpu")).view(-1, *[1] * (len(shape) - dim - 1)).expand(*shape)


def is_mixed(shadow: Tensor) -> bool:
    """Says whether any element depends on more than one token."""
    tokens = shadow & TOKENS
    return bool((tokens & (tokens - 1)).any())


def varies(shadow: Tensor, dim: int) -> bool:
    """Says whether elements along ``dim`` depend on different tokens."""
    tokens = shadow & TOKENS
    return bool(((tokens != 0) & (tokens != union_along(tokens, [dim]))).any())


class Shadows:
    """Holds the shadows of all tensors in a traced run on ``length`` tokens."""

    def __init__(self, length: int) -> None:
        self.length = length
        # Has each storage that the traced code created. Its shadow is None if it comes from weights alone.
        self._of_storage = WeakIdKeyDictionary()

    def is_token_sized(self, size: int) -> bool:
        """Says whether a dimension of this size is taken to hold tokens."""
        return size > 0 and size % self.length == 0

    def was_created(self, tensor: Tensor) -> bool:
        """Says whether the traced code created this tensor's storage."""
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._of_storage

    def known(self, tensor: Tensor) -> Tensor | None:
        """Returns the stored shadow, shaped like the tensor, or None if the tensor comes from weights alone."""
        flat: Tensor | None = self._of_storage.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        if flat is None:
            return None
        if (count := tensor.untyped_storage().nbytes() // tensor.itemsize) != len(flat):  # viewed as another dtype
            units = math.gcd(count, len(flat))
            flat = union_along(flat.view(units, -1), [1]).expand(units, count // units).flatten()
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def of(self, tensor: Tensor) -> Tensor:
        """Returns any tensor's shadow. A weight with a token-sized dimension counts as a table of positions."""
        if (shadow := self.known(tensor)) is not None:
            return shadow
        strides = tensor.stride() if tensor.layout == torch.strided else [1] * tensor.dim()
        is_table = any(step and self.is_token_sized(size) for size, step in zip(tensor.shape, strides, strict=True))
        return scalar(POSITIONAL * is_table).expand(tensor.shape)

    def put(self, tensor: Tensor, shadow: Tensor | None) -> None:
        """Sets the shadow of a tensor that the traced code has written. None only registers its storage."""
        storage = tensor.untyped_storage()
        if shadow is None:
            self._of_storage.setdefault(storage, None)
            return
        if self._of_storage.get(storage) is None:
            self._of_storage[storage] = scalar().repeat(storage.nbytes() // tensor.itemsize)
        if len(self._of_storage[storage]) != storage.nbytes() // tensor.itemsize:
            raise NotPerToken("it writes to a tensor's bytes as another type")
        own = self.known(tensor)
        assert own is not None
        own.copy_(shadow.expand(tensor.shape).clone())

    def count_with_tokens(self) -> int:
        """Returns the number of live storages that depend on a token."""
        return sum(flat is not None and bool(union(flat) & TOKENS) for flat in self._of_storage.values())
