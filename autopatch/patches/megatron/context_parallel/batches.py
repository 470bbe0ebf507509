"""Checks that the ranks that split a block's input were given the same one."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.parallel.split import Split
from autopatch.patches import context

_PROJECTIONS = 4


def check_same(states: Tensor, group: Any, tower: str) -> None:
    if _differ(states, group):
        raise context.refusal(
            "context-parallel-megatron.blocks",
            f"ranks {dist.get_process_group_ranks(group)} share each sequence, and their inputs to {tower} differ. "
            "They need the same batch, weights and seed: choose each by get_data_parallel_rank(), not by the global "
            "rank.",
        )


def _differ(states: Tensor, group: Any) -> bool:
    """The same answer on every rank. Each computed its own copy, so rounding is allowed for."""
    with torch.no_grad(), torch.autocast(states.device.type, enabled=False):
        own = _fingerprint(states)[None]
        everyone = Split(group, (1,) * group.size()).gathered(own, 0).cpu()
    gaps, norm = (everyone - everyone[0]).abs().amax(0), everyone[:, 2].max()
    return bool(gaps[:2].any() or (gaps[2:] > norm * max(1e-4, torch.finfo(states.dtype).eps)).any())


def _fingerprint(states: Tensor) -> Tensor:
    """Length, batch size, norm, and sums with weights that differ for every token and feature."""
    rows = states.flatten(0, 1).float()
    sums = (rows @ _weights(rows.size(1), rows) * _weights(len(rows), rows)).sum(0)
    return torch.cat([rows.new_tensor(states.shape[:2]), torch.linalg.vector_norm(rows)[None], sums])


def _weights(count: int, like: Tensor) -> Tensor:
    numbers = torch.arange(1, count + 1, dtype=like.dtype, device=like.device)
    return torch.outer(numbers, numbers.new_tensor(range(1, _PROJECTIONS + 1))).sin()
