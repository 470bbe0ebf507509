"""Measures the share of a block's work that runs whole, in its first split call, and tells the user."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from autopatch.base import outcomes, process
from autopatch.base.types import Function
from autopatch.parallel import work
from autopatch.patches import context
from autopatch.patches.megatron.context_parallel import attention, shard


class Survey:
    """Its methods wrap the ``forward`` of a block's modules."""

    def __init__(self, tower: str) -> None:
        self.has_whole_parts = False
        self._tower = tower
        self._meter: work.Meter | None = None
        self._is_done = False

    def measure(self, is_last: bool, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps each layer of the block, and its final norm."""
        if self._is_done or (local := shard.current()) is None:
            return forward(*args, **kwargs)
        meter = self._meter = self._meter or work.Meter()
        output = self.split(forward, *args, **kwargs)
        if is_last:
            self._meter, self._is_done = None, True
            entry = meter.entry(attention.COUNTED_AS, self._tower, local.layout.split.total)
            if entry["parts"]:
                outcomes.record_whole(entry)
            if entry["parts"] and not process.rank_in_job():  # the other ranks' figures differ a little
                context.warn(work.describe(entry))
        return output

    def split(self, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        local = shard.current()
        with self._meter.split(len(local.split.sizes)) if self._meter and local else nullcontext():
            return forward(*args, **kwargs)

    def whole(self, part: str, why: str, name: str, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self._meter.whole(part, why, name) if self._meter and shard.around() else nullcontext():
            return forward(*args, **kwargs)
