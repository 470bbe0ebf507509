"""Confirms that a weight which backward reads again still has the values that forward used."""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from autopatch.base.errors import AutopatchError
from autopatch.kernels import checksums


class _Verdict:
    """Collects one backward pass's comparisons on one device, so that they need one host sync between them."""

    def __init__(self) -> None:
        self.changes: list[Tensor] = []

    def __call__(self) -> None:
        if torch.stack(self.changes).any():
            raise AutopatchError(
                "autopatch: a weight was modified through .data between forward and backward, so the activations that "
                "backward rebuilt from it are not forward's. Run the script with --set recompute=none."
            )


_verdicts: WeakValueDictionary[tuple[int, torch.device], _Verdict] = WeakValueDictionary()  # autograd holds them


class Seal:
    """Holds the checksum of a weight, or of a cast of it, for which ``checksums.can_sum`` is true."""

    def __init__(self, weight: Tensor) -> None:
        self._shape, self._sum = weight.shape, checksums.of_whole(weight)

    def confirm(self, weight: Tensor) -> Tensor:
        """Returns the weight. If it has changed, the running backward pass raises as it ends."""
        task = torch._C._current_graph_task_id()
        if task != -1 and weight.shape == self._shape and checksums.can_sum(weight):
            if (verdict := _verdicts.get((task, weight.device))) is None:
                verdict = _verdicts[task, weight.device] = _Verdict()
                torch.autograd.Variable._execution_engine.queue_callback(verdict)
            verdict.changes.append(checksums.of_whole(weight) != self._sum)
        return weight
