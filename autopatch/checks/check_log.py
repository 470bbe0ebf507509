"""Records what ``--check`` has found in this process, for the report and for the summary at exit."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TypedDict


class CheckEntry(TypedDict):
    rule: str
    calls: int
    with_gradients: int
    error: float
    tolerance: float
    mismatch: str
    unchecked: dict[str, int]


@dataclass
class RuleChecks:
    """Holds the results of ``--check`` for one rule."""

    calls: int = 0  # how many were compared and agreed
    with_gradients: int = 0
    error: float = 0.0  # of the call that came nearest to its tolerance
    tolerance: float = 0.0
    mismatch: str = ""  # the description of the first failure
    unchecked: Counter[str] = field(default_factory=Counter)  # calls that could not be compared, by reason
    # By layer and call signature: how often it was tried, and whether its last forward pass ran the patch.
    tries: Counter[object] = field(default_factory=Counter)
    ran_forward: dict[object, bool] = field(default_factory=dict)

    def note_agreement(self, error: float, tolerance: float, has_gradients: bool) -> None:
        if not self.calls or error / tolerance > self.error / self.tolerance:
            self.error, self.tolerance = error, tolerance
        self.calls += 1
        self.with_gradients += has_gradients

    def summary(self) -> str:
        if self.mismatch:
            return "FAILED"
        agreed = (
            f"{self.calls} call{'s agree' if self.calls > 1 else ' agrees'}, {self.with_gradients} with gradients; "
            f"largest error {self.error:.1e} (tolerance {self.tolerance:.0e})"
        )
        left_out = (f"{calls} not checked: {reason}" for reason, calls in self.unchecked.items())
        return "; ".join([agreed] * bool(self.calls) + list(left_out))


class CheckLog:
    def __init__(self) -> None:
        self._rules: dict[str, RuleChecks] = {}

    def of(self, rule: str) -> RuleChecks:
        return self._rules.get(rule) or self._rules.setdefault(rule, RuleChecks())

    def _with_results(self) -> list[tuple[str, RuleChecks]]:
        return [(rule, checks) for rule, checks in sorted(self._rules.copy().items()) if checks.summary()]

    def is_empty(self) -> bool:
        return not any(checks.calls or checks.mismatch for checks in self._rules.values())

    def summary(self) -> list[str]:
        return [f"{rule}: {checks.summary()}" for rule, checks in self._with_results()]

    def entries(self) -> list[CheckEntry]:
        return [
            {
                "rule": rule,
                "calls": checks.calls,
                "with_gradients": checks.with_gradients,
                "error": checks.error,
                "tolerance": checks.tolerance,
                "mismatch": checks.mismatch,
                "unchecked": dict(checks.unchecked),
            }
            for rule, checks in self._with_results()
        ]
