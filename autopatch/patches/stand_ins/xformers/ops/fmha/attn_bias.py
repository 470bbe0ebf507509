"""xformers' common attention masks. Each is a window, within each packed sequence if it is block-diagonal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

_Window = tuple[int | None, int | None]
_Self = TypeVar("_Self", bound="AttentionBias")


class AttentionBias:
    _is_top_left: ClassVar[bool] = False  # whether the first query lines up with the first key, not the last ones

    def _window(self) -> _Window:
        """Returns how many earlier and later keys a query sees. None is all of them."""
        return None, None

    def _blocks(self, q_len: int, kv_len: int) -> Iterable[tuple[tuple[int, int], tuple[int, int]]]:
        return [((0, q_len), (0, kv_len))]

    def to(self: _Self, device: Any) -> _Self:
        return self

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        """Returns the mask as 0 and -inf, to be added to scores of this shape."""
        (left, right), (q_len, kv_len) = self._window(), shape[-2:]
        mask = torch.full((q_len, kv_len), -torch.inf, dtype=dtype, device=device)
        for rows, columns in self._blocks(q_len, kv_len):
            block = mask[slice(*rows), slice(*columns)]
            diagonal = 0 if self._is_top_left else block.size(1) - block.size(0)
            visible = torch.ones_like(block, dtype=torch.bool)
            visible = visible if left is None else visible.triu(diagonal - left)
            block.masked_fill_(visible if right is None else visible.tril(diagonal + right), 0)
        return mask.expand(*shape)


def _causal_window(size: int) -> _Window:
    if size <= 0:
        raise ValueError(f"a window must have at least one key, not {size}")
    return size - 1, 0


class LowerTriangularMask(AttentionBias):
    _is_top_left = True

    def __init__(self, device: Any = None) -> None:
        pass

    def _window(self) -> _Window:
        return None, 0

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Any) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias


class LowerTriangularFromBottomRightMask(AttentionBias):
    def _window(self) -> _Window:
        return None, 0

    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def _window(self) -> _Window:
        return _causal_window(self._window_size)


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def _window(self) -> _Window:
        return self.window_left, self.window_right


@dataclass
class _SeqLenInfo:
    """Says where the packed sequences start."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Any = None) -> _SeqLenInfo:
        lengths = [int(length) for length in seqlens]
        starts = [0, *accumulate(lengths)]
        on_device = torch.tensor(starts, dtype=torch.int32, device="cuda" if device is None else device)
        return cls(on_device, max(lengths), min(lengths), starts)

    def to(self, device: Any) -> _SeqLenInfo:
        return replace(self, seqstart=self.seqstart.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Splits [1, total_tokens, ...] into batches of these many sequences, or into single ones."""
        batch_sizes = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        edges = [self.seqstart_py[index] for index in (0, *accumulate(batch_sizes))]
        batches = x.split([stop - start for start, stop in pairwise(edges)], 1)
        return [batch.reshape(size, -1, *x.shape[2:]) for size, batch in zip(batch_sizes, batches, strict=True)]


def _joined(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([batch.flatten(0, 1) for batch in batches])[None]


def _lengths(batches: Sequence[Tensor]) -> list[int]:
    return [batch.size(1) for batch in batches for _ in range(len(batch))]


@dataclass
class BlockDiagonalMask(AttentionBias):
    """Lets each packed sequence attend only to itself."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Any:
        queries = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
        return cls(queries, queries if kv_seqlen is None else _SeqLenInfo.from_seqlens(kv_seqlen, device=device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        """Returns the mask for some batches of different lengths, and their tokens as one batch of 1."""
        mask = cls.from_seqlens(_lengths(tensors))
        return replace(mask, _batch_sizes=[len(batch) for batch in tensors]), _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Any, Tensor, Tensor, Tensor | None]:
        mask = cls.from_seqlens(_lengths(tensors_q), _lengths(tensors_k))
        mask = replace(mask, _batch_sizes=[len(batch) for batch in tensors_q])
        return mask, _joined(tensors_q), _joined(tensors_k), None if tensors_v is None else _joined(tensors_v)

    def _blocks(self, q_len: int, kv_len: int) -> Iterable[tuple[tuple[int, int], tuple[int, int]]]:
        return zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)

    def to(self, device: Any) -> Any:
        return replace(self, q_seqinfo=self.q_seqinfo.to(device), k_seqinfo=self.k_seqinfo.to(device))

    def split(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    split_queries = split

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def make_causal(self) -> Any:
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> Any:
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> Any:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)

    def _as(self, kind: Any, *window_size: int) -> Any:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, *window_size)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    _is_top_left = True

    def _window(self) -> _Window:
        return None, 0


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def _window(self) -> _Window:
        return None, 0


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def _window(self) -> _Window:
        return _causal_window(self._window_size)


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def _window(self) -> _Window:
        return _causal_window(self._window_size)
