"""What the recurrent kernels share: precision, recomputation, and the decay of the state within a chunk."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def kernel(formula: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes a formula ignore autocast, and save only its inputs for backward. Its first argument is a tensor."""

    @wraps(formula)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(args[0].device.type, enabled=False):
            if not torch.is_grad_enabled():
                return formula(*args, **kwargs)
            return checkpoint(formula, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return run


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def to_chunks(tensor: Tensor, size: int) -> Tensor:
    """Turns [batch, seq, heads, dim] into [batch, heads, chunks, size, dim], and fills the last chunk with zeros."""
    padded = F.pad(tensor.transpose(1, 2), (0, 0, 0, -tensor.size(1) % size))
    return torch.unflatten(padded.contiguous(), 2, (-1, size))


def from_chunks(tensor: Tensor, seq_len: int) -> Tensor:
    """Undoes ``to_chunks``."""
    return tensor.flatten(2, 3)[:, :, :seq_len].transpose(1, 2)


def sequence_numbers(seq_idx: Tensor, like: Tensor) -> Tensor:
    """Numbers the runs of equal values in ``seq_idx`` from 0, so that an index which comes back starts a new one."""
    if seq_idx.shape != like.shape[:2]:
        raise ValueError(f"seq_idx is {tuple(seq_idx.shape)}, and the tokens are {tuple(like.shape[:2])}")
    return F.pad((seq_idx[:, 1:] != seq_idx[:, :-1]).float(), (1, 0)).cumsum(1)


class Decay(NamedTuple):
    """The factors by which the state shrinks between two places in a chunk. They are 0 across packed sequences."""

    between: Tensor  # [batch, heads, chunks, size, size]: to the row's token from the column's; 0 from a later one
    from_start: Tensor  # [batch, heads, chunks, size, 1]: to each token from the end of the previous chunk

    @classmethod
    def of(cls, log_decay: Tensor, size: int, seq_idx: Tensor | None) -> Decay:
        """Takes each token's log decay, [batch, seq, heads]."""
        steps = to_chunks(log_decay[..., None], size)
        is_cut = torch.ones(size, size, dtype=torch.bool, device=steps.device).triu_(1)
        from_start = steps.cumsum(3).exp()
        # Each span has its own sum. A difference of running sums would lose small decays that follow large ones.
        spans = torch.where(is_cut.T, steps, 0).cumsum(3)
        if seq_idx is not None:
            numbers = sequence_numbers(seq_idx, log_decay)
            numbers = torch.cat([numbers, numbers[:, -1:].expand(-1, -numbers.size(1) % size)], 1)
            numbers = numbers.view(len(numbers), 1, -1, size, 1)
            is_cut = is_cut | (numbers != numbers.mT)
            previous = F.pad(numbers[:, :, :-1, -1:], (0, 0, 0, 0, 1, 0))
            from_start = from_start.masked_fill(numbers != previous, 0)
        return cls(spans.exp().masked_fill(is_cut, 0), from_start)

    @property
    def to_end(self) -> Tensor:
        """Returns the factor from each token to the end of its chunk, [batch, heads, chunks, size, 1]."""
        return self.between[..., -1, :, None]

    @property
    def across(self) -> Tensor:
        """Returns the factor across each whole chunk, [batch, heads, chunks, 1, 1]."""
        return self.from_start[..., -1:, :]
