"""The product of each expert's tokens with that expert's matrix."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def grouped_matmul(tokens: Tensor, matrices: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """Tokens are sorted by expert. An expert with none still gets a gradient, which data parallelism waits for."""
    return torch.cat([part @ matrix for part, matrix in zip(tokens.split(list(counts)), matrices, strict=True)])
