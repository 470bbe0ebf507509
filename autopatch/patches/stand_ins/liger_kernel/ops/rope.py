"""The rotary embedding of queries and keys."""

from __future__ import annotations

import torch
from torch import Tensor

from autopatch.kernels import rotary
from autopatch.patches.stand_ins.layers import is_traced


class LigerRopeFunction:
    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        position_ids: Tensor | None = None,
        unsqueeze_dim: int = 1,
        rotary_dim: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Rotates the first ``rotary_dim`` channels of ``q`` and ``k``, [batch, num_heads, seq, head_dim].

        As in Liger, only the first ``rotary_dim / 2`` columns of the tables are read, they get no gradient, and
        ``position_ids`` is unused.
        """
        width = min(cos.size(-1), q.size(-1)) if rotary_dim is None else rotary_dim
        if width % 2 or not 0 < width <= min(q.size(-1), 2 * cos.size(-1)):
            raise ValueError(f"rotary_dim is {width}, but must be even, and fit both the heads and the tables.")
        cos, sin = (_full_table(table, q.size(2), width, unsqueeze_dim) for table in (cos, sin))
        return _rotated(q, cos, sin), _rotated(k, cos, sin)


def _full_table(table: Tensor, length: int, width: int, unsqueeze_dim: int) -> Tensor:
    """Returns the table as [batch or 1, 1, length, width]."""
    if table.dim() == 4:
        table = table.squeeze(unsqueeze_dim if table.size(unsqueeze_dim) == 1 else 1)
    half = table.detach().reshape(-1, 1, *table.shape[-2:])[:, :, :length, : width // 2]
    return torch.cat([half, half], -1)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width, dtype = cos.size(-1), torch.promote_types(x.dtype, cos.dtype)
    rotate = rotary.by_formula if is_traced() else rotary.rotate
    output = rotate(x[..., :width].to(dtype), cos.to(dtype), sin.to(dtype)).to(x.dtype)
    return output if width == x.size(-1) else torch.cat([output, x[..., width:]], -1)
