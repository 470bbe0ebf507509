"""Checks that all ranks of a context-parallel group give a block the same input."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.parallel.split import Split
from autopatch.patches import context

_PROJECTIONS = 4


def check_same(hidden_states: Tensor, group: dist.ProcessGroup, tower: str) -> None:
    if _differ(hidden_states, group):
        raise context.refusal(
            "context-parallel-megatron.blocks",
            f"ranks {dist.get_process_group_ranks(group)} share each sequence, and their inputs to {tower} differ. "
            "They need the same batch, weights and seed: choose each by get_data_parallel_rank(), not by the global "
            "rank.",
        )


def _differ(hidden_states: Tensor, group: dist.ProcessGroup) -> bool:
    """Says whether the ranks' inputs differ by more than rounding. It is a collective, and all ranks get one answer."""
    with torch.no_grad(), torch.autocast(hidden_states.device.type, enabled=False):
        local = _fingerprint(hidden_states)[None]
        fingerprints = Split(group, (1,) * group.size()).gathered(local, 0).cpu()
    differences, norm = (fingerprints - fingerprints[0]).abs().amax(0), fingerprints[:, 2].max()
    return bool(
        differences[:2].any() or (differences[2:] > norm * max(1e-4, torch.finfo(hidden_states.dtype).eps)).any()
    )


def _fingerprint(hidden_states: Tensor) -> Tensor:
    """Summarises [seq, batch, hidden] as a vector: seq, batch, the norm, and a few position-weighted sums."""
    rows = hidden_states.flatten(0, 1).float()
    sums = (rows @ _weights(rows.size(1), rows) * _weights(len(rows), rows)).sum(0)
    return torch.cat([rows.new_tensor(hidden_states.shape[:2]), torch.linalg.vector_norm(rows)[None], sums])


def _weights(count: int, like: Tensor) -> Tensor:
    numbers = torch.arange(1, count + 1, dtype=like.dtype, device=like.device)
    return torch.outer(numbers, numbers.new_tensor(range(1, _PROJECTIONS + 1))).sin()
