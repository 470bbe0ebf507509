"""What one run recorded, and how far two runs are apart."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

Sketch = list[float]


class Precision(NamedTuple):
    rounding: float
    loss: float  # the tolerances
    tensors: float


PRECISIONS = {
    "float32": Precision(2**-23, 1e-4, 1e-3),
    "float16": Precision(2**-11, 2e-3, 1e-2),
    "bfloat16": Precision(2**-8, 1e-2, 5e-2),
}


@dataclass
class Step:
    """An optimizer step; or, for a script that takes none, a call of its model."""

    losses: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # by rank
    norms: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    ranks: set[int] = field(default_factory=set)
    replicas: dict[tuple[str, str, int], list[Sketch]] = field(default_factory=dict)  # by name, seat and size

    def add(self, record: dict[str, Any]) -> None:
        rank = record["rank"]
        self.ranks.add(rank)
        for loss in record.get("losses", ()):
            self.losses[rank] += loss
        for norm in record.get("norms", ()):
            self.norms[rank] += norm
        if record.get("seconds"):
            self.seconds[rank] += record["seconds"]
        for seat, name, size, values, *is_part in record["tensors"]:
            known = self.replicas.setdefault((name, seat, size), [])
            if any(is_part) and known:
                known[0] = [a + b for a, b in zip_longest(known[0], values, fillvalue=0.0)]
            elif values not in known:
                known.append(values)

    @property
    def loss(self) -> float | None:
        return statistics.fmean(self.losses.values()) if self.losses else None

    @property
    def norm(self) -> float | None:
        return statistics.fmean(self.norms.values()) if self.norms else None


@dataclass
class Result:
    steps: dict[int, Step] = field(default_factory=dict)
    calls: dict[int, Step] = field(default_factory=dict)
    rules_that_ran: set[str] | None = None
    precision: str = "float32"
    has_dropout: bool = False
    memory: int = 0
    cut_short: str = ""  # why we stopped it before its last step
    failure: str = ""  # how it ended, if by an error
    last_words: str = ""

    def add(self, record: dict[str, Any]) -> None:
        kind = record["kind"]
        if kind in ("step", "call"):
            (self.steps if kind == "step" else self.calls).setdefault(record["number"], Step()).add(record)
            self.memory = max(self.memory, record["memory"])
        elif kind == "rules":
            self.rules_that_ran = {*(self.rules_that_ran or ()), *record["ran"]}
        elif kind == "precision" and record["name"] in PRECISIONS:
            self.precision = max(self.precision, record["name"], key=PRECISIONS.__getitem__)
        elif kind == "dropout":
            self.has_dropout = True
        elif kind == "stop":
            self.cut_short = self.cut_short or record["reason"]

    @property
    def series(self) -> list[Step]:
        """Without a last step that only some ranks reached."""
        steps = [step for _, step in sorted((self.steps or self.calls).items())]
        return [step for step in steps if step.ranks == steps[0].ranks] if self.steps else steps

    @property
    def seconds(self) -> float | None:
        times = [max(step.seconds.values()) for step in self.series[1:] if step.seconds]
        return statistics.median(times) if times else None


class Gap(NamedTuple):
    """Relative errors in one step."""

    loss: float
    tensors: float
    where: str
    unmatched: int  # tensors that only one run has

    def exceeds(self, loss: float, tensors: float) -> bool:
        return not (self.loss <= loss and self.tensors <= tensors)


def gaps(expected: Result, found: Result) -> list[Gap]:
    return [_gap(*pair) for pair in zip(expected.series, found.series, strict=False)]


def _gap(expected: Step, found: Step) -> Gap:
    """A tensor counts as at least 1% of the largest: one that should be zero is all rounding."""
    shared = expected.replicas.keys() & found.replicas.keys()
    floor = 0.01 * max((_length(expected.replicas[key][0]) for key in shared), default=0.0)
    errors = [
        (min(_distance(one, other, floor) for one in expected.replicas[key]), key[0])
        for key in shared
        for other in found.replicas[key]
    ]
    if expected.replicas and not shared:
        errors.append((math.inf, "the runs have no tensor in common"))
    if expected.norm is not None and found.norm is not None:
        errors.append((_distance([expected.norm], [found.norm], 0.0), "the norm before clipping"))
    losses = ([] if step.loss is None else [step.loss] for step in (expected, found))
    tensors, where = max(errors, default=(0.0, ""))
    unmatched = len(expected.replicas.keys() ^ found.replicas.keys())
    return Gap(_distance(next(losses), next(losses), 1e-6), tensors, where, unmatched)


def _length(values: Sketch) -> float:
    return math.hypot(*filter(math.isfinite, values))


def _distance(expected: Sketch, found: Sketch, floor: float) -> float:
    pairs = zip_longest(expected, found, fillvalue=0.0)
    apart = math.hypot(*(a - b for a, b in pairs if math.isfinite(a) or math.isfinite(b)))
    size = max(_length(expected), floor)
    return 0.0 if not apart else apart / size if size and math.isfinite(apart) else math.inf
