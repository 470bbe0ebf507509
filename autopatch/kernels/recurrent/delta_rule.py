"""The gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks"), computed a chunk at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopatch.kernels.gradients import TensorFunction
from autopatch.kernels.recurrent.chunks import Decay, from_chunks, kernel, to_chunks, upcast


@kernel
def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, scale: float,
    initial_state: Tensor | None = None, seq_idx: Tensor | None = None, chunk_size: int = 64,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the output, shaped like ``value``, and the last state, [batch, heads, key_dim, value_dim].

    ``query`` and ``key`` are [batch, seq, heads, key_dim], ``value`` is [batch, seq, heads, value_dim], and
    ``log_decay`` and ``beta`` are [batch, seq, heads]. For each token:

        state = exp(log_decay) * state
        state = state + outer(key, beta * (value - key @ state))
        output = scale * query @ state
    """
    seq_len, dtype = value.size(1), value.dtype
    size = min(chunk_size, seq_len)
    query, key, value, beta = (to_chunks(upcast(part), size) for part in (query, key, value, beta[..., None]))
    decay = Decay.of(log_decay.to(value.dtype), size, seq_idx)

    # What a token writes depends on what the earlier ones of its chunk wrote, which is a triangular system.
    solver = _UnitLowerInverse.apply(beta * (key @ key.mT) * decay.between) * beta.mT
    from_values, from_state = solver @ value, solver @ (key * decay.from_start)
    scores, reading_query = (query @ key.mT) * decay.between, query * decay.from_start
    writing_key = (key * decay.to_end).mT

    state = value.new_zeros(*key.shape[:2], key.size(-1), value.size(-1)) if initial_state is None else initial_state
    state, outputs = state.to(value.dtype), []
    parts = (from_values, from_state, scores, reading_query, writing_key, decay.across)
    for own, erased, within, reading, writing, across in zip(*(part.unbind(2) for part in parts), strict=True):
        written = own - erased @ state
        outputs.append(reading @ state + within @ written)
        state = across * state + writing @ written
    return from_chunks(torch.stack(outputs, 2) * scale, seq_len).to(dtype).contiguous(), state


class _UnitLowerInverse(TensorFunction):
    """Inverts the identity plus the strictly lower triangle of a matrix.

    It uses only matrix products, which every device is fast at. Each round merges the inverses of neighbouring diagonal
    blocks into that of a block twice the size. A power series would lose all precision on similar keys.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        size = matrix.size(-1)
        places = torch.arange(size, device=matrix.device)
        inverse = torch.eye(size, dtype=matrix.dtype, device=matrix.device).expand_as(matrix).clone()
        for level in range((size - 1).bit_length()):
            block = places // 2**level
            corners = matrix * ((block[:, None] == block + 1) & (block % 2 == 0))
            inverse = inverse - (inverse @ corners @ inverse if level else corners)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        inverse: Tensor = ctx.saved_tensors[0]
        return -(inverse.mT @ grad_output @ inverse.mT).tril(-1)
