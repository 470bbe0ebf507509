"""Defines the lines of the porting report, and turns them into findings and text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from autopatch.doctor.findings import LEVELS, Finding, Level

Verdict = Literal["blocks", "falls back", "served"]
Kind = Literal["package", "extension", "kernel", "feature", "source"]
# When a line runs, from the surest to the least sure. "start" is in a function that the script always calls.
When = Literal["import", "start", "condition", "call", "build", "never"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
WHENS: tuple[When, ...] = get_args(When)
CERTAIN = ("import", "start")
_WHEN_IN_WORDS: dict[When, str] = {
    "import": "at import", "start": "always called", "condition": "on a condition", "call": "if called",
    "build": "when built", "never": "not reached",
}  # fmt: skip


class Entry(NamedTuple):
    """Is one line of the project, with what becomes of it. docs/porting.md describes each field."""

    file: str
    line: int
    kind: Kind
    subject: str
    name: str
    when: When
    verdict: Verdict
    rule: str
    detail: str
    advice: str

    def level(self) -> Level:
        if self.verdict != "blocks" or self.when == "build":
            return "note"
        return "fault" if self.when in CERTAIN else "warning"

    def gravity(self) -> tuple[int, int, int]:
        """Returns a key that sorts the gravest entry first. A line that is never reached comes last."""
        return self.when == "never", VERDICTS.index(self.verdict), WHENS.index(self.when)


def _groups(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Groups the entries that have one cause, gravest first."""
    groups: dict[tuple[str, ...], list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: (LEVELS.index(entry.level()), VERDICTS.index(entry.verdict))):
        groups.setdefault((entry.verdict, entry.subject, entry.detail, entry.advice), []).append(entry)
    return list(groups.values())


def findings(entries: Iterable[Entry]) -> Iterator[Finding]:
    """Yields one finding for each cause that stops the script, or may."""
    for first, *others in _groups(entries):
        if first.level() != "note":
            place = f"{first.file}:{first.line}, {_WHEN_IN_WORDS[first.when]}"
            more = f", and {len(others)} more" * bool(others)
            yield Finding(first.level(), first.subject, f"{place}{more}: {first.detail}", first.advice)


def text(entries: Iterable[Entry]) -> Iterator[str]:
    """Yields the report's lines, with one paragraph for all causes that have the same explanation."""
    paragraphs: dict[tuple[str, ...], list[Entry]] = {}
    for group in _groups(entries):
        first = group[0]
        paragraphs.setdefault((first.verdict, first.level(), first.detail, first.advice), []).extend(group)
    for (verdict, level, *sentences), group in paragraphs.items():
        places = [f"{entry.file}:{entry.line}" for entry in group]
        width = max(map(len, places))
        subjects = list(dict.fromkeys(entry.subject for entry in group))
        title = ", ".join(subjects[:5]) + f" and {len(subjects) - 5} more" * (len(subjects) > 5)
        yield ""
        yield f"{verdict}: {title}" + f" ({level})" * (level != "note")
        for place, entry in zip(places, group, strict=True):
            yield f"    {place:{width}}  {_WHEN_IN_WORDS[entry.when]:14}  {entry.name}"
        yield from (f"  {sentence}" for sentence in sentences if sentence)
