"""Describes which positions of a sequence each rank holds, and reorders tensors between rank and sequence order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from autopatch.parallel.split import Split

if TYPE_CHECKING:
    import torch.distributed as dist


def zigzag_ranges(cu_seqlens: Sequence[int], cp_size: int, rank: int) -> list[range]:
    """Returns a rank's positions in Megatron's order: an early and a late one of each sequence's 2 * cp_size chunks."""
    ranges = []
    for start, stop in pairwise(cu_seqlens):
        chunk, rest = divmod(stop - start, 2 * cp_size)
        if rest:
            raise ValueError(
                f"a sequence has {stop - start} tokens, and context_parallel_size={cp_size} needs it padded to a "
                f"multiple of {2 * cp_size}"
            )
        ranges += [range(start + n * chunk, start + (n + 1) * chunk) for n in (rank, 2 * cp_size - 1 - rank)]
    return ranges


@dataclass(frozen=True)
class Layout:
    """The positions that each rank of a context-parallel group holds. Rank order is all ranks' tokens, concatenated."""

    group: dist.ProcessGroup
    positions: Sequence[Sequence[range]]  # for each rank, its ranges of positions

    @classmethod
    def zigzag(cls, group: dist.ProcessGroup, cu_seqlens: Sequence[int]) -> Layout:
        return cls(group, [zigzag_ranges(cu_seqlens, group.size(), rank) for rank in range(group.size())])

    @classmethod
    def repeated(cls, split: Split, times: int) -> Layout:
        """Returns the layout where sequence parallelism makes ``times`` parts, and ``split`` cuts each of them."""
        offsets = [part * split.total for part in range(times)]
        shards = pairwise(accumulate(split.sizes, initial=0))
        return cls(
            split.group, [[range(offset + start, offset + stop) for offset in offsets] for start, stop in shards]
        )

    @property
    def split(self) -> Split:
        return Split(self.group, tuple(sum(map(len, ranges)) for ranges in self.positions))

    @property
    def is_consecutive(self) -> bool:
        return all(one.stop == other.start for one, other in pairwise(self._ranges()))

    def local_part(self, whole: Tensor, dim: int = 0) -> Tensor:
        """Selects this rank's positions from a tensor that has the whole sequence along ``dim``."""
        pieces = [whole.narrow(dim, span.start, len(span)) for span in self.positions[self.group.rank()]]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)

    def to_sequence_order(self, in_rank_order: Tensor, dim: int = 0) -> Tensor:
        return _rearranged(in_rank_order, dim, self._ranges(), sorted(self._ranges(), key=lambda span: span.start))

    def to_rank_order(self, in_sequence_order: Tensor, dim: int = 0) -> Tensor:
        return _rearranged(in_sequence_order, dim, sorted(self._ranges(), key=lambda span: span.start), self._ranges())

    def gather(self, local: Tensor, dim: int) -> Tensor:
        """All-gathers the ranks' parts along ``dim``, in sequence order."""
        if local.dtype == torch.bool:  # not every back end sends it
            return self.gather(local.to(torch.uint8), dim).bool()
        return self.to_sequence_order(self.split.gather(local, dim), dim)

    def _ranges(self) -> list[range]:
        return [span for ranges in self.positions for span in ranges if span]


def _rearranged(tensor: Tensor, dim: int, current: list[range], wanted: list[range]) -> Tensor:
    if current == wanted:
        return tensor
    pieces = dict(zip(current, tensor.split([len(span) for span in current], dim), strict=True))
    return torch.cat([pieces[span] for span in wanted], dim)
