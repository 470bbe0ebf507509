"""Corrects the positions that a layer makes with ``torch.arange``, which on a shard would start again at 0."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from autopatch.parallel.dependence import callers

CallSites = frozenset[callers.Place]


class ShiftArange(TorchFunctionMode):
    """Adds the shard's first position to each ``arange`` of the shard's length that the given lines of code make."""

    def __init__(self, sites: CallSites, own_positions: range) -> None:
        super().__init__()
        self._sites, self._own_positions = sites, own_positions

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        is_positions = getattr(function, "__name__", "") == "arange" and len(output) == len(self._own_positions)
        return output + self._own_positions.start if is_positions and callers.place() in self._sites else output
