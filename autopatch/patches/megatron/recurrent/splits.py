"""Runs the convolution and the recurrences of a layer whose tokens are split over context-parallel ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from torch import Tensor

from autopatch.kernels import recurrent
from autopatch.parallel import mixers
from autopatch.parallel.split import Split
from autopatch.patches import context


class Layout(Protocol):
    """Says which positions each rank holds."""

    @property
    def split(self) -> Split: ...

    @property
    def is_consecutive(self) -> bool: ...

    def to_sequence_order(self, in_rank_order: Tensor, dim: int) -> Tensor: ...

    def to_rank_order(self, in_sequence_order: Tensor, dim: int) -> Tensor: ...


_Operands = Mapping[str, Tensor | None]
_TOKENS, _WEIGHT = mixers.Layout(1, 2), mixers.Layout(None, 0)
_layout: ContextVar[Layout | None] = ContextVar("layout", default=None)


@contextmanager
def over(layout: Layout) -> Iterator[None]:
    """Says which tokens the running layer has."""
    token = _layout.set(layout)
    try:
        yield
    finally:
        _layout.reset(token)


def total(tokens: int) -> int:
    """Returns the length of the whole sequence, for a layer that has ``tokens`` of it."""
    return tokens if (layout := _layout.get()) is None else layout.split.total


def recurrence(
    function: Callable[..., tuple[Tensor, Tensor]], tokens: _Operands, weights: _Operands, has_state: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and the last state of ``function(**tokens, **weights)``. A split layer has no such state."""
    if _layout.get() is None:
        return function(**tokens, **weights)
    if has_state:
        raise context.refusal("megatron-recurrent.mamba", "a layer whose sequence is split cannot keep its state.")
    return _by_heads(lambda **shares: function(**shares)[0], tokens, weights), None


def _by_heads(function: Callable[..., Tensor], tokens: _Operands, weights: _Operands) -> Tensor:
    """Returns ``function(**tokens, **weights)``, of which each rank computes some heads over the whole sequence.

    ``tokens`` and the result are [batch, seq, heads or groups, ...], and ``weights`` are [heads, ...].
    """
    if (layout := _layout.get()) is None:
        return function(**tokens, **weights)

    def in_order(**shares: Tensor) -> Tensor:
        ordered = {name: layout.to_sequence_order(x, 1) for name, x in shares.items() if name in tokens}
        return layout.to_rank_order(function(**shares | ordered), 1)

    operands = {name: (x, _TOKENS) for name, x in tokens.items() if x is not None}
    num_heads = max(x.size(2) for x, _ in operands.values())
    operands |= {name: (x, _WEIGHT) for name, x in weights.items() if x is not None}
    return mixers.by_heads(in_order, layout.split, num_heads, operands, _TOKENS)


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool) -> Tensor:
    """Is the kernel of that name. ``seq_idx`` covers the whole sequence."""

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, seq_idx: Tensor | None = seq_idx) -> Tensor:
        return recurrent.causal_conv1d(x, weight, bias, seq_idx, silu)

    if (layout := _layout.get()) is None or not layout.is_consecutive:
        return _by_heads(convolve, {"x": x}, {"weight": weight, "bias": bias})
    extended, own = mixers.with_halo(layout.split, x, 1, weight.size(1) - 1), layout.split.own
    numbers = None if seq_idx is None else seq_idx[:, own.stop - extended.size(1) : own.stop]
    return convolve(extended, weight, bias, numbers)[:, -len(own) :]
