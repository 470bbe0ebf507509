"""The shadows, which are kept for each storage so that views and writes through views need no rules."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

LENGTHS = (13, 17, 19, 23, 29, 31, 37, 41)  # primes, so that a dimension that one of them divides is the tokens'
TOKENS = (1 << LENGTHS[-1]) - 1
PLACED = 1 << 41  # it depends on where in the input a token is, or on how many there are
UNWRITTEN = 1 << 42  # no operator that we saw has written it
ROW = 1 << 43  # it is the number of a token's row, which is good for indexing alone
ONE_DRAW = 1 << 44  # a random number for all tokens
COUNTS = tuple(1 << bit for bit in range(45, 63))  # one for each line that calls arange
MIXES = "it mixes tokens outside the attention interface"


class Doubt(BaseException):
    """Why the code is not shown to treat each token alone. The code's own ``except Exception`` must not catch it."""


def scalar(bits: int = 0) -> Tensor:
    return torch.tensor(bits, device="cpu")


def along(shadow: Tensor, dims: Iterable[int] | None = None) -> Tensor:
    """The union along these dimensions, or all, which are kept with a size of 1."""
    axes = None if dims is None or not shadow.dim() else tuple(dims)
    return torch.from_numpy(np.asarray(np.bitwise_or.reduce(shadow.numpy(), axis=axes, keepdims=True)))


def union(shadow: Tensor) -> int:
    return int(along(shadow))


def of_tokens(shape: Sequence[int], dim: int) -> Tensor:
    """Each token depends on itself."""
    return (1 << torch.arange(shape[dim], device="cpu")).view(-1, *[1] * (len(shape) - dim - 1)).expand(*shape)


def is_mixed(shadow: Tensor) -> bool:
    tokens = shadow & TOKENS
    return bool((tokens & (tokens - 1)).any())


def varies(shadow: Tensor, dim: int) -> bool:
    """Whether different tokens lie along this dimension."""
    tokens = shadow & TOKENS
    return bool(((tokens != 0) & (tokens != along(tokens, [dim]))).any())


class Shadows:
    def __init__(self, length: int) -> None:
        self.length = length
        # A storage that the code has made is here. Its shadow is None if it comes from weights alone.
        self._of_storage = WeakIdKeyDictionary()

    def is_long(self, size: int) -> bool:
        return size > 0 and size % self.length == 0

    def is_own(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._of_storage

    def known(self, tensor: Tensor) -> Tensor | None:
        """None for a tensor that comes from weights alone."""
        flat = self._of_storage.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        if flat is None:
            return None
        if (count := tensor.untyped_storage().nbytes() // tensor.itemsize) != len(flat):  # read as another type
            units = math.gcd(count, len(flat))
            flat = along(flat.view(units, -1), [1]).expand(units, count // units).flatten()
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def of(self, tensor: Tensor) -> Tensor:
        if (shadow := self.known(tensor)) is not None:
            return shadow
        steps = tensor.stride() if tensor.layout == torch.strided else [1] * tensor.dim()
        is_table = any(step and self.is_long(size) for size, step in zip(tensor.shape, steps, strict=True))
        return scalar(PLACED * is_table).expand(tensor.shape)

    def put(self, tensor: Tensor, shadow: Tensor | None) -> None:
        storage = tensor.untyped_storage()
        if shadow is None:
            self._of_storage.setdefault(storage, None)
            return
        if self._of_storage.get(storage) is None:
            self._of_storage[storage] = scalar().repeat(storage.nbytes() // tensor.itemsize)
        if len(self._of_storage[storage]) != storage.nbytes() // tensor.itemsize:
            raise Doubt("it writes to a tensor's bytes as another type")
        own = self.known(tensor)
        assert own is not None
        own.copy_(shadow.expand(tensor.shape).clone())

    def count_with_tokens(self) -> int:
        """Of the storages that are still alive."""
        return sum(flat is not None and bool(union(flat) & TOKENS) for flat in self._of_storage.values())
