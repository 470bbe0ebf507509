"""Tells the user which parts of a model run whole, and measures their share of the work when they first do."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from autopatch.base import outcomes, process
from autopatch.parallel import work
from autopatch.patches import context
from autopatch.patches.transformers.context_parallel import RULE


@dataclass
class _Known:
    layers: set[tuple[int, str]] = field(default_factory=set)  # the whole layers that were reported, with the reason
    was_late: bool = False  # whether some layers had run before the last measurement began


_known: WeakKeyDictionary[nn.Module, _Known] = WeakKeyDictionary()


class WholeWork:
    """Follows one forward pass through a model's layers. A model that is split entirely is never measured."""

    def __init__(self, model: Any, layers: list[nn.Module], ranks: int) -> None:
        self._model, self._layers, self._ranks = model, layers, ranks
        self._known = _known.setdefault(layers[0], _Known())
        self._meter = work.Meter() if self._known.was_late else None
        self._names: dict[nn.Module, str] = {}
        self._new: set[tuple[int, str]] = set()
        self._missed_split = self._missed_whole = self._has_ended = False

    @property
    def is_measuring(self) -> bool:
        """Whether this is one of the first passes in which some layer runs whole. All ranks of a group agree on it."""
        return self._meter is not None

    def split(self) -> AbstractContextManager[None]:
        self._missed_split |= self._meter is None
        return self._meter.split(self._ranks) if self._meter else nullcontext()

    def whole(self, module: nn.Module, why: str) -> AbstractContextManager[None]:
        if not self._has_ended and module in self._layers and (id(module), why) not in self._known.layers:
            self._new.add((id(module), why))
            self._meter = self._meter or work.Meter()
        if self._meter is None:
            self._missed_whole = True
            return nullcontext()
        self._names = self._names or {part: name for name, part in self._model.named_modules()}
        return self._meter.whole(type(module).__name__, why, self._names.get(module, ""))

    def finish(self, length: int) -> None:
        """Ends the forward pass. A measurement that began late is made again in the next pass, for the report."""
        meter, self._meter, self._has_ended = self._meter, None, True
        if meter is None:
            return
        self._known.was_late = self._missed_split or self._missed_whole
        if self._missed_whole:
            return
        entry = meter.entry(RULE, type(self._model).__name__, length)
        self._known.layers |= self._new
        if entry["parts"]:
            outcomes.record_whole(entry)
        if self._new and not process.rank_in_job():  # the other ranks would repeat it with slightly other figures
            context.warn(work.describe(entry, is_upper_bound=self._missed_split))
