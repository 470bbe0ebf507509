"""Moves tokens between a padded batch, [batch, seq, ...], and packed sequences, [total_tokens, ...]."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor

from . import __version__

_RETURNS_LENGTHS = Version(__version__) >= Version("2.7")


def __getattr__(name: str) -> Any:
    if name not in ("rearrange", "repeat"):  # programs import these two of einops through this module
        raise AttributeError(f"autopatch's stand-in for {__name__} has no attribute {name!r}")
    return getattr(importlib.import_module("einops"), name)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    """Returns the packed tokens, their flat indices, cu_seqlens, the longest length, and each row's used length.

    ``unused_mask`` marks tokens that are packed too, but that do not count as used.
    """
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    packed = _packed(hidden_states, kept, kept.sum(-1, dtype=torch.int32))
    return (*packed, attention_mask.sum(-1, dtype=torch.int32)) if _RETURNS_LENGTHS else packed


def unpad_input_for_concatenated_sequences(hidden_states: Tensor, attention_mask_in_length: Tensor) -> tuple[Any, ...]:
    """Packs rows that each hold several sequences, whose lengths are the row's non-zero entries of the mask."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.size(1), device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes ``unpad_input``, with zeros for the padding."""
    padded: Tensor = index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
    return padded


def _packed(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    cu_seqlens = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, cu_seqlens, int(lengths.max())
