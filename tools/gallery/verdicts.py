"""Decides, from what the observer saw, whether a program trained and whether its losses are the reference's."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path

from gallery.programs import Program


@dataclass(frozen=True)
class Step:
    losses: list[float]  # one for each backward pass since the last step
    devices: list[str]  # those of the optimizer's weights
    changed: bool  # whether the step changed a weight
    finite: bool  # whether it left all of them finite


@dataclass(frozen=True)
class Run:
    error: str | None  # why the command failed, if it did
    ranks: dict[int, list[Step]]

    @classmethod
    def read(cls, folder: Path) -> Run:
        ranks = {}
        for file in sorted(folder.glob("*.jsonl"), key=lambda file: int(file.stem)):
            steps = (Step(**json.loads(line)) for line in file.read_text().splitlines())
            # torch's checkpoint loader makes an idle step, only to allocate the optimizer's state.
            ranks[int(file.stem)] = [step for step in steps if step.losses or step.changed]
        return cls(None, ranks)

    def losses(self) -> dict[tuple[int, int, int], float]:
        """Every loss, by rank, step and backward pass."""
        return {
            (rank, number, index): loss
            for rank, steps in self.ranks.items()
            for number, step in enumerate(steps)
            for index, loss in enumerate(step.losses)
        }


@dataclass(frozen=True)
class Verdict:
    passed: bool
    detail: str

    def __str__(self) -> str:
        return self.detail if self.passed else f"**fails**: {self.detail}"


def judge(program: Program, device: str, run: Run, reference: Run | None) -> Verdict:
    if fault := training_fault(program, device, run):
        return Verdict(False, fault)
    if reference is None:
        return Verdict(True, "trains")
    if fault := training_fault(program, "cpu", reference):
        return Verdict(False, f"it trains, but its reference does not: {fault}")
    found, expected = run.losses(), reference.losses()
    if found.keys() != expected.keys():
        return Verdict(False, "its backward passes are not the reference's")
    # Relative to the largest loss, since one that crosses zero has no useful relative error.
    difference = max(abs(found[key] - expected[key]) for key in expected) / max(map(abs, expected.values()))
    if difference > program.tolerance:
        return Verdict(False, f"its losses differ by {difference:.1e}")
    return Verdict(True, f"matches, {difference:.0e}" if difference else "matches exactly")


def training_fault(program: Program, device: str, run: Run) -> str | None:
    """Says why the run is not the training on ``device`` that was asked for, if it is not."""
    if run.error:
        return run.error
    if list(run.ranks) != list(range(program.ranks)):
        return f"an optimizer stepped on {len(run.ranks)} of {program.ranks} ranks"
    for rank, steps in run.ranks.items():
        losses = [loss for step in steps for loss in step.losses]
        devices = sorted({name for step in steps for name in step.devices})
        if len(steps) != program.steps:
            return f"rank {rank} made {len(steps)} of {program.steps} steps"
        if devices != [device]:
            return f"rank {rank} trained on {' and '.join(devices)}"
        if not all(map(math.isfinite, losses)) or not all(step.finite for step in steps):
            return f"a loss or a weight of rank {rank} is not finite"
        if not all(step.losses for step in steps) or not any(losses):
            return f"rank {rank} stepped without a loss"
        if not all(step.changed for step in steps[1:-1] or steps):  # a schedule may start and end at a rate of 0
            return f"a step of rank {rank} changed no weight"
    return None
