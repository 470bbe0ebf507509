"""Defines doctor's report on a launch script, and turns it into findings and text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from autopatch.doctor.findings import Finding, Level

Verdict = Literal["refused", "unknown", "mistake", "differs", "unresolved", "speed only", "translated"]
# Each verdict's level and advice, gravest first.
_VERDICTS: dict[Verdict, tuple[Level, str]] = {
    "refused": ("fault", "Change the flag, or remove it."),
    "unknown": ("fault", "Correct the flag, or remove it."),
    "mistake": ("warning", "Correct the script."),
    "differs": ("warning", "Make sure that the difference is acceptable."),
    "unresolved": ("note", ""),
    "speed only": ("note", ""),
    "translated": ("note", ""),
}


class Entry(NamedTuple):
    """Is a flag, or with an empty ``flag`` a remark on a line. docs/porting.md describes each field."""

    file: str
    line: int
    flag: str
    given: str
    verdict: Verdict
    detail: str
    becomes: str = ""
    is_certain: bool = True

    def level(self) -> Level:
        level = _VERDICTS[self.verdict][0]
        return "warning" if level == "fault" and not self.is_certain else level


class Report(NamedTuple):
    programs: list[str]  # those that take Megatron's flags
    other_programs: list[str]
    parser_error: str  # why Megatron's own parser could not be asked, if it could not
    flags: list[Entry]

    @classmethod
    def from_json(cls, fields: list[Any]) -> Report:
        programs, others, parser_error, flags = fields
        return cls(programs, others, parser_error, [Entry(*entry) for entry in flags])

    def as_json(self) -> dict[str, Any]:
        return {**self._asdict(), "flags": [entry._asdict() for entry in self.flags]}

    def gaps(self, name: str) -> Iterator[Finding]:
        """Yields what was not checked, so that a report with no faults is not taken for more than it is."""
        if self.parser_error:
            problem = f"Misspelt flags and wrong values were not looked for: {self.parser_error}."
            yield Finding("warning", name, problem, "Run doctor in your checkout of Megatron-LM.")
        if not self.programs and not self.other_programs:
            problem = "It starts no Python program, as far as it could be read."
            yield Finding("warning", name, problem, "Give doctor the script's arguments, and set its variables.")
        for program in self.other_programs:
            problem = "It is not one of Megatron's programs, so its flags were not checked."
            yield Finding("note", program, problem, '"autopatch doctor" with its name lists what in it needs CUDA.')

    def findings(self) -> Iterator[Finding]:
        for entry in self.flags:
            if entry.level() != "note":
                problem = f"{entry.file}:{entry.line}{', on a condition' * (not entry.is_certain)}: {entry.detail}"
                yield Finding(entry.level(), entry.flag or entry.file, problem, _VERDICTS[entry.verdict][1])

    def text(self, name: str) -> Iterator[str]:
        counts = Counter(entry.verdict for entry in self.flags)
        summary = ", ".join(f"{verdict} {counts[verdict]}" for verdict in _VERDICTS if counts[verdict])
        starts = ", ".join(self.programs + self.other_programs) or "no program"
        yield f"{name} starts {starts}" + f"; {summary or 'no flag to report'}" * bool(self.programs or summary)
        for verdict in filter(counts.get, _VERDICTS):
            paragraphs: dict[str, list[Entry]] = {}
            for entry in self.flags:
                if entry.verdict == verdict:
                    paragraphs.setdefault(entry.detail, []).append(entry)
            yield from ("", f"{verdict}:")
            for detail, group in paragraphs.items():
                for entry in group:
                    given = entry.given + f" -> {entry.becomes}" * bool(entry.becomes) or detail
                    yield f"  {entry.file}:{entry.line}  {given}" + "  (on a condition)" * (not entry.is_certain)
                if group[0].flag:
                    yield f"      {detail}"
