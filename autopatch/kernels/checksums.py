"""Checksums of weights, which show a write through ``.data`` where autograd's version counter does not."""

from __future__ import annotations

import torch
from torch import Tensor


def can_sum(weight: Tensor) -> bool:
    """Says whether the weight's rows are in memory, as whole 32-bit words."""
    if weight.dim() < 2 or not (weight.is_contiguous() and weight.numel() and weight.untyped_storage().nbytes()):
        return False
    return not (weight.shape[-1] * weight.itemsize % 4 or weight.storage_offset() * weight.itemsize % 4)


def of_rows(weight: Tensor) -> Tensor:
    """Returns an integer for each row. An integer sum is exact in any order, and so with any number of threads."""
    words = weight.detach().view(torch.int32)
    return words.sum(-1, dtype=torch.int32).add_(words[..., 0])  # without that, a negated row could have the same sum


def of_whole(weight: Tensor) -> Tensor:
    """Returns one integer, which depends on the order of the rows too."""
    return of_rows(weight).flatten().cumsum(0, dtype=torch.int32).sum(dtype=torch.int32)
