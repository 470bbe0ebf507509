"""Checks that all ranks of a context-parallel group have the same input, in one small collective and one host sync."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.parallel.split import Split
from autopatch.patches import context

_PROJECTIONS = 4
_ROWS_AT_ONCE = 1024  # which bounds the float32 copy of half-precision values
_PRIMES = 65521, 16777213  # float32 holds every number below the second


def check_same(
    values: Tensor | None,
    group: dist.ProcessGroup,
    tower: str,
    integers: Sequence[Tensor | None] = (),
    objects: bool = False,
    tensor_parallel: dist.ProcessGroup | None = None,
) -> bool:
    """Raises if the ranks' ``values`` differ by more than rounding, or their ``integers`` at all.

    It returns whether any rank ``objects``, here or in the ``tensor_parallel`` group of a rank. All of those must take
    the same path, although a script may hook only one of them.
    """
    differ, any_objects = compare(values, group, integers, objects, tensor_parallel)
    if differ:
        raise context.refusal(
            "context-parallel-megatron.blocks",
            f"ranks {dist.get_process_group_ranks(group)} share each sequence, and their inputs to {tower} differ. "
            "They need the same batch, weights and seed: choose each by get_data_parallel_rank(), not by the global "
            "rank.",
        )
    return any_objects


def compare(
    values: Tensor | None,
    group: dist.ProcessGroup,
    integers: Sequence[Tensor | None],
    objects: bool | Tensor,
    tensor_parallel: dist.ProcessGroup | None,
) -> tuple[bool, bool]:
    """Says whether the ranks' inputs differ, and whether any rank objects. All ranks get the same answers."""
    values = torch.zeros(1, 1, device=torch.cuda.current_device()) if values is None else values
    with torch.no_grad(), torch.autocast(values.device.type, enabled=False):
        rounded = _fingerprint(values)
        objections = rounded.new_zeros(1) + objects
        if tensor_parallel is not None and tensor_parallel.size() > 1:
            dist.all_reduce(objections, group=tensor_parallel)
        shapes = [len(values), values.numel() % _PRIMES[1]]
        exact = [_checksum(tensor, rounded) for tensor in integers]
        local = torch.cat([rounded, objections, rounded.new_tensor(shapes), *exact])
        every = Split(group, (1,) * group.size()).gathered(local[None], 0).cpu()
    differences, count = (every - every[0]).abs().amax(0), len(rounded)
    tolerance = every[:, 0].max() * max(1e-4, torch.finfo(values.dtype).eps)
    return bool((differences[:count] > tolerance).any() or differences[count + 1 :].any()), bool(every[:, count].any())


def _fingerprint(values: Tensor) -> Tensor:
    """Summarises a tensor as a vector: its norm, and a few position-weighted sums."""
    rows = values.reshape(-1, values.size(-1))
    across = _weights(rows.size(1), rows)
    pieces = (piece.float() for piece in rows.split(_ROWS_AT_ONCE))
    norms, sums = zip(*((torch.linalg.vector_norm(piece), piece @ across) for piece in pieces), strict=True)
    norm = torch.linalg.vector_norm(torch.stack(norms))
    return torch.cat([norm[None], (torch.cat(sums) * _weights(len(rows), rows)).sum(0)])


def _weights(count: int, like: Tensor) -> Tensor:
    numbers = torch.arange(1, count + 1, dtype=torch.float32, device=like.device)
    return torch.outer(numbers, numbers.new_tensor(range(1, _PROJECTIONS + 1))).sin()


def _checksum(integers: Tensor | None, like: Tensor) -> Tensor:
    if integers is None:
        return like.new_zeros(1)
    places = torch.arange(integers.numel(), device=integers.device) % _PRIMES[0] + 1
    return (((integers.flatten().long() + 1) * places).sum() % _PRIMES[1])[None].to(like)
