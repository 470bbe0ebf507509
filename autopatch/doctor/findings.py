"""Defines doctor's results: its findings, and the entry that each rule gets in ``--json``."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypedDict

Level = Literal["fault", "warning", "note"]
LEVELS: tuple[Level, ...] = ("fault", "warning", "note")
# "off" is a rule that would fit if it were on. "unexamined" is one that cannot be checked here.
Fit = Literal["fits", "off", "misfit", "unexamined"]


class Finding(NamedTuple):
    level: Level
    subject: str  # a rule, a package, or "device"
    problem: str
    advice: str


class RuleResult(TypedDict):
    id: str
    target: str
    status: Fit
    reason: str
    fingerprints: dict[str, str]  # of the installed source of each entry in the rule's ``relies_on``
