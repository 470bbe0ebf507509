"""Mamba-2's selective scan (Dao and Gu, "Transformers are SSMs"), computed a chunk at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from autopatch.kernels.recurrent.chunks import Decay, from_chunks, kernel, to_chunks, upcast


@kernel
def selective_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, gate: Tensor | None = None,
    initial_state: Tensor | None = None, seq_idx: Tensor | None = None, chunk_size: int = 64,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the output, shaped like ``x``, and the last state, [batch, heads, head_dim, state_dim].

    ``x`` and ``gate`` are [batch, seq, heads, head_dim], ``dt`` is [batch, seq, heads], ``A`` is [heads], and ``D`` is
    [heads] or [heads, head_dim]. ``B`` and ``C`` are [batch, seq, groups, state_dim], each for a run of heads. For each
    token:

        state = exp(dt * A) * state + outer(dt * x, B)
        output = (state @ C + D * x) * silu(gate)
    """
    (batch, seq_len, heads, head_dim), dtype, x = x.shape, x.dtype, upcast(x)
    size, dt = min(chunk_size, seq_len), dt.to(x.dtype)
    decay = Decay.of(dt * A, size, seq_idx)
    inputs = to_chunks(x * dt[..., None], size)
    B, C = (to_chunks(part.to(x.dtype), size) for part in (B, C))
    scores = C @ B.mT  # once for each group
    B, C, scores = (_for_each_head(part, heads) for part in (B, C, scores))

    state = x.new_zeros(batch, heads, head_dim, B.size(-1)) if initial_state is None else initial_state.to(x.dtype)
    entering = []
    for added, across in zip(((inputs * decay.to_end).mT @ B).unbind(2), decay.across.unbind(2), strict=True):
        entering.append(state)
        state = across * state + added
    output = (scores * decay.between) @ inputs + (C @ torch.stack(entering, 2).mT) * decay.from_start
    output = from_chunks(output, seq_len)
    if D is not None:
        output = output + x * D.view(heads, -1)
    if gate is not None:
        output = output * torch.nn.functional.silu(upcast(gate))
    return output.to(dtype).contiguous(), state


def _for_each_head(of_groups: Tensor, heads: int) -> Tensor:
    return of_groups[:, :, None].expand(-1, -1, heads // of_groups.size(1), -1, -1, -1).flatten(1, 2)
