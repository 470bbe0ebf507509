"""Which positions of a sequence each rank holds when it comes to attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from autopatch.parallel.split import Split


def zigzag_runs(edges: Sequence[int], ranks: int, rank: int) -> list[range]:
    """Megatron's order: of each sequence, one early and one late chunk out of ``2 * ranks``."""
    runs = []
    for start, stop in pairwise(edges):
        chunk, rest = divmod(stop - start, 2 * ranks)
        if rest:
            raise ValueError(
                f"a sequence has {stop - start} tokens, and context_parallel_size={ranks} needs it padded to a "
                f"multiple of {2 * ranks}"
            )
        runs += [range(start + n * chunk, start + (n + 1) * chunk) for n in (rank, 2 * ranks - 1 - rank)]
    return runs


@dataclass(frozen=True)
class Layout:
    group: Any
    held: Sequence[Sequence[range]]  # for each rank, its runs of positions

    @classmethod
    def zigzag(cls, group: Any, edges: Sequence[int]) -> Layout:
        return cls(group, [zigzag_runs(edges, group.size(), rank) for rank in range(group.size())])

    @classmethod
    def repeated(cls, split: Split, times: int) -> Layout:
        """Sequence parallelism cuts a sequence into ``times`` parts, and ``split`` cuts each of those."""
        firsts = [part * split.total for part in range(times)]
        shards = pairwise(accumulate(split.sizes, initial=0))
        return cls(split.group, [[range(first + start, first + stop) for first in firsts] for start, stop in shards])

    @property
    def split(self) -> Split:
        return Split(self.group, tuple(sum(map(len, runs)) for runs in self.held))

    def own(self, whole: Tensor, dim: int = 0) -> Tensor:
        return torch.cat([whole.narrow(dim, run.start, len(run)) for run in self.held[self.group.rank()]], dim)

    def in_order(self, rank_after_rank: Tensor, dim: int = 0) -> Tensor:
        return _rearranged(rank_after_rank, dim, self._runs(), sorted(self._runs(), key=lambda run: run.start))

    def rank_after_rank(self, in_order: Tensor) -> Tensor:
        return _rearranged(in_order, 0, sorted(self._runs(), key=lambda run: run.start), self._runs())

    def whole(self, own: Tensor, dim: int) -> Tensor:
        if own.dtype == torch.bool:  # not every back end sends it
            return self.whole(own.to(torch.uint8), dim).bool()
        return self.in_order(self.split.gather(own, dim), dim)

    def _runs(self) -> list[range]:
        return [run for runs in self.held for run in runs if run]


def _rearranged(tensor: Tensor, dim: int, now: list[range], wanted: list[range]) -> Tensor:
    if now == wanted:
        return tensor
    pieces = dict(zip(now, tensor.split([len(run) for run in now], dim), strict=True))
    return torch.cat([pieces[run] for run in wanted], dim)
