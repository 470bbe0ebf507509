"""Serves the one function of Transformer Engine's extension that Megatron's layers need to cut a packed batch."""

from __future__ import annotations

from functools import partial
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from autopatch.patches import context
from autopatch.patches.megatron.context_parallel.layout import zigzag_ranges
from autopatch.patches.megatron.kernels import readings


def supply(module: ModuleType, rule: str) -> None:
    """Gives the module a ``tex`` whose errors name ``rule``."""
    context.assign(module, "tex", SimpleNamespace(thd_get_partitioned_indices=partial(_partitioned_indices, rule)))


def _partitioned_indices(rule: str, cu_seqlens: Tensor, total_tokens: int, cp_size: int, cp_rank: int) -> Tensor:
    """Returns the positions of this rank's tokens in a packed batch, each of whose sequences is cut in zigzag order."""
    boundaries = readings.on_host(cu_seqlens).tolist()
    try:
        if boundaries[-1] != total_tokens:
            raise ValueError(f"cu_seqlens ends at {boundaries[-1]}, but the batch has {total_tokens} tokens")
        ranges = zigzag_ranges(boundaries, cp_size, cp_rank)
    except ValueError as error:
        raise context.refusal(rule, f"{error}.") from None
    return torch.cat([torch.arange(span.start, span.stop, device=cu_seqlens.device) for span in ranges])
