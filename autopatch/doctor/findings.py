"""What doctor has to say."""

from __future__ import annotations

from typing import Literal, NamedTuple

Level = Literal["fault", "warning", "note"]
LEVELS: tuple[Level, ...] = ("fault", "warning", "note")


class Finding(NamedTuple):
    level: Level
    subject: str  # a rule, a package, or "device"
    problem: str
    advice: str
