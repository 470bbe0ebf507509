"""Decides whether a run trained, and whether its figures are those of a reference."""

from __future__ import annotations

import math
from statistics import mean

from launch_scripts.runner import Outcome
from launch_scripts.shrink import STEPS

LEAST_FALL = 0.01  # without a margin, a model that learns nothing would pass half of the time


def training_fault(outcome: Outcome) -> str | None:
    """Says why the run is not training with finite, falling losses, if it is not."""
    if fault := finite_fault(outcome, STEPS - 1):  # one fewer, for the odd step at which float16 overflows
        return fault
    losses = outcome.series()
    half = len(losses) // 2
    if not mean(losses[-half:]) < (1 - LEAST_FALL) * mean(losses[:half]):
        return f"its loss does not fall by {LEAST_FALL:.0%}: {losses[0]:.3f} to {losses[-1]:.3f}"
    return None


def finite_fault(outcome: Outcome, steps: int) -> str | None:
    if outcome.error:
        return outcome.error
    if len(outcome.series()) < steps:
        return f"its optimizer made only {len(outcome.series())} steps"
    for name in figures(outcome):
        if not all(map(math.isfinite, outcome.series(name))):
            return f"its {name} is not finite"
    return None


def figures(outcome: Outcome) -> list[str]:
    """The names of the losses, such as BERT's "sop loss" and the routers', and of the gradient norm."""
    return sorted({"lm loss", "grad norm", *(name for step in outcome.steps for name in step if name.endswith("loss"))})


def difference(found: Outcome, expected: Outcome, name: str) -> float:
    """The largest relative difference in a figure at any step. It is infinite if either run lacks a value."""
    ours, theirs = found.series(name), expected.series(name)
    if not ours or len(ours) != len(theirs) or not all(map(math.isfinite, ours + theirs)):
        return math.inf
    return max(abs(a - b) / max(abs(a), abs(b), 1e-30) for a, b in zip(ours, theirs, strict=True))
