"""Collects what the ranks of one run recorded, and measures the relative error between two runs."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, TypedDict

from autopatch.base.outcomes import LayerEntry

Sketch = list[float]  # a short random projection of a tensor, which preserves distances approximately


class Record(TypedDict, total=False):
    """Is one JSON line that a rank writes. Each has ``kind`` and ``rank``; the other keys depend on the kind."""

    kind: Literal["step", "call", "rules", "precision", "dropout", "stop"]
    rank: int
    number: int  # of the step or call
    losses: list[float]
    norms: list[float]
    tensors: list[list[Any]]  # each is [rank coordinates, name, size, sketch], and for a gradient also is_shard
    seconds: float | None
    memory: int
    ran: list[str]  # names of rules
    splits: list[LayerEntry]  # what context parallelism counted for the report
    name: str  # of a dtype
    reason: str  # for a stop


class Precision(NamedTuple):
    """Holds a dtype's relative rounding error, and the relative tolerances for the loss and for tensors."""

    rounding: float
    loss: float
    tensors: float


PRECISIONS = {
    "float32": Precision(2**-23, 1e-4, 1e-3),
    "float16": Precision(2**-11, 2e-3, 1e-2),
    "bfloat16": Precision(2**-8, 1e-2, 5e-2),
}


@dataclass
class Step:
    """Holds all ranks' records of one optimizer step, or of one forward call if the script does not train."""

    losses: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # by rank
    norms: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    ranks: set[int] = field(default_factory=set)
    # The distinct values that replicas have for a tensor, by its name, rank coordinates and size.
    replicas: dict[tuple[str, str, int], list[Sketch]] = field(default_factory=dict)

    def add(self, record: Record) -> None:
        rank = record["rank"]
        self.ranks.add(rank)
        for loss in record.get("losses", ()):
            self.losses[rank] += loss
        for norm in record.get("norms", ()):
            self.norms[rank] += norm
        if seconds := record.get("seconds"):
            self.seconds[rank] += seconds
        for coordinates, name, size, values, *is_shard in record["tensors"]:
            known = self.replicas.setdefault((name, coordinates, size), [])
            if any(is_shard) and known:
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
    split: set[str] = field(default_factory=set)  # the layers that were split, and attention's methods
    not_split: set[tuple[str, str]] = field(default_factory=set)  # layers that were not in some call, and why
    precision: str = "float32"
    has_dropout: bool = False
    memory: int = 0
    cut_short: str = ""  # why we stopped it before its last step
    failure: str = ""  # how it ended, if by an error
    log_tail: str = ""  # of the rank that failed

    def add(self, record: Record) -> None:
        kind = record["kind"]
        if kind in ("step", "call"):
            (self.steps if kind == "step" else self.calls).setdefault(record["number"], Step()).add(record)
            self.memory = max(self.memory, record["memory"])
        elif kind == "rules":
            self.rules_that_ran = {*(self.rules_that_ran or ()), *record["ran"]}
            self.split.update(entry["layer"] for entry in record["splits"] if entry["fused"])
            self.not_split.update((entry["layer"], why) for entry in record["splits"] for why in entry["stock"])
        elif kind == "precision" and record["name"] in PRECISIONS:
            self.precision = max(self.precision, record["name"], key=PRECISIONS.__getitem__)
        elif kind == "dropout":
            self.has_dropout = True
        elif kind == "stop":
            self.cut_short = self.cut_short or record["reason"]

    @property
    def series(self) -> list[Step]:
        """Returns the steps in order, without any that only some ranks reached; or the calls, if there is no step."""
        steps = [step for _, step in sorted((self.steps or self.calls).items())]
        return [step for step in steps if step.ranks == steps[0].ranks] if self.steps else steps

    @property
    def seconds(self) -> float | None:
        times = [max(step.seconds.values()) for step in self.series[1:] if step.seconds]
        return statistics.median(times) if times else None


class Gap(NamedTuple):
    """Holds the relative errors of one step: in the loss, and in the worst tensor, which ``where`` names."""

    loss: float
    tensors: float
    where: str
    unmatched: int  # tensors that only one run has

    def exceeds(self, loss: float, tensors: float) -> bool:
        return not (self.loss <= loss and self.tensors <= tensors)


def gaps(expected: Result, found: Result) -> list[Gap]:
    return [_gap(*pair) for pair in zip(expected.series, found.series, strict=False)]


def _gap(expected: Step, found: Step) -> Gap:
    """Compares two steps. A norm counts as at least 1% of the largest, as a tensor near zero is all rounding error."""
    shared = expected.replicas.keys() & found.replicas.keys()
    floor = 0.01 * max((_norm(expected.replicas[key][0]) for key in shared), default=0.0)
    errors = [
        (min(_relative_error(one, other, floor) for one in expected.replicas[key]), key[0])
        for key in shared
        for other in found.replicas[key]
    ]
    if expected.replicas and not shared:
        errors.append((math.inf, "the runs have no tensor in common"))
    if expected.norm is not None and found.norm is not None:
        errors.append((_relative_error([expected.norm], [found.norm], 0.0), "the norm before clipping"))
    losses = ([] if step.loss is None else [step.loss] for step in (expected, found))
    tensors, where = max(errors, default=(0.0, ""))
    unmatched = len(expected.replicas.keys() ^ found.replicas.keys())
    return Gap(_relative_error(next(losses), next(losses), 1e-6), tensors, where, unmatched)


def _norm(values: Sketch) -> float:
    return math.hypot(*filter(math.isfinite, values))


def _relative_error(expected: Sketch, found: Sketch, floor: float) -> float:
    pairs = zip_longest(expected, found, fillvalue=0.0)
    apart = math.hypot(*(a - b for a, b in pairs if math.isfinite(a) or math.isfinite(b)))
    size = max(_norm(expected), floor)
    return 0.0 if not apart else apart / size if size and math.isfinite(apart) else math.inf
