"""The two recurrences a token at a time, which ``--check`` compares the chunked kernels with.

They start from a state of zeros, and the scan takes one group. Backward keeps a state for every token.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from autopatch.kernels.recurrent.chunks import upcast


def _tokens(log_decay: Tensor, seq_idx: Tensor | None, *parts: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields each token's decay, [batch, heads, 1, 1], and its row of each part, [batch, heads, 1, dim]."""
    decay = upcast(log_decay).exp()[..., None]
    if seq_idx is not None:
        continues = seq_idx == torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
        decay = decay * continues[..., None, None]
    return zip(*(upcast(part)[..., None, :].unbind(1) for part in (decay, *parts)), strict=True)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, scale: float, seq_idx: Tensor | None
) -> Tensor:
    state, outputs = upcast(value.new_zeros(())), []
    for decay, q, k, v, strength in _tokens(log_decay, seq_idx, query, key, value, beta[..., None]):
        state = decay * state
        state = state + k.mT * strength * (v - (k.mT * state).sum(-2, keepdim=True))
        outputs.append(scale * (q.mT * state).sum(-2))
    return torch.stack(outputs, 1).to(value.dtype)


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, seq_idx: Tensor | None) -> Tensor:
    state, outputs = upcast(x.new_zeros(())), []
    for decay, written, b, c in _tokens(dt * A, seq_idx, upcast(x) * dt[..., None], B, C):
        state = decay * state + written.mT * b
        outputs.append((state * c).sum(-1))
    return torch.stack(outputs, 1).to(x.dtype)
