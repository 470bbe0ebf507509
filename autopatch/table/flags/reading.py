"""Says what each of MindSpeed's flags on a command line means here, and rewrites that line for Megatron."""

from __future__ import annotations

import shlex
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from autopatch.table.flags import entries
from autopatch.table.flags.command_line import CommandLine, Refused
from autopatch.table.flags.entries import Entry, Kind

MODEL_FLAGS = "mindspeed_flags"  # the attribute that holds the flags which autopatch builds into the model


@dataclass(frozen=True)
class Finding:
    flag: str
    given: str  # the flag with its values
    kind: Kind
    why: str
    becomes: str = ""  # Megatron's flags and autopatch's settings that take its place


@dataclass(frozen=True)
class Reading:
    findings: list[Finding]
    argv: list[str]  # for Megatron's parser; a flag that the table does not know is still in it
    attributes: dict[str, Any]  # to set on the parsed arguments

    def of_kind(self, kind: Kind) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == kind]


def read(argv: Sequence[str], defined: Container[str] = ()) -> Reading:
    """Reads the arguments that follow the program's name.

    ``defined`` holds the flags of the program's own parser, which keep the meaning that the program gives them.
    A command line with none of MindSpeed's flags or values comes back unchanged.
    """
    line = CommandLine(argv)
    theirs = {flag for flag in entries.usages() if flag not in defined}
    added_values = [(entry, flag) for entry in entries.entries() if entry.values for flag in entry.megatron]
    if theirs.isdisjoint(line.flags()) and not any(entry.matches(flag, line) for entry, flag in added_values):
        return Reading([], list(argv), {})
    findings, settled = [], set()
    for entry in entries.entries():
        for flag in entry.names():
            if flag not in settled and (flag in theirs or flag in entry.megatron) and entry.matches(flag, line):
                findings.append(_apply(entry, flag, line))
                if flag in theirs:
                    settled.add(flag)
    return Reading(findings, line.words(without=settled), line.attributes)


def _apply(entry: Entry, flag: str, line: CommandLine) -> Finding:
    values = line.values(flag) or []
    given = shlex.join([flag, *values])
    try:
        value = " ".join(values) if flag in entry.megatron else entries.usages()[flag].parse(values)
    except ValueError as wanted:
        return Finding(flag, given, "refused", f"It takes {wanted}.")
    before, attributes = CommandLine(line.words()), dict(line.attributes)
    try:
        _translate(entry, flag, value, line)
    except Refused as cause:
        return Finding(flag, given, "refused", str(cause))
    changed = [name for name in line.flags() if line.values(name) != before.values(name)]
    becomes = [shlex.join([name, *(line.values(name) or ())]) for name in changed]
    becomes += [f"{k}={v}" for k, v in line.attributes.items() if k != MODEL_FLAGS and attributes.get(k) != v]
    return Finding(flag, given, entry.kind, entry.why, " ".join(becomes))


def _translate(entry: Entry, flag: str, value: Any, line: CommandLine) -> None:
    new = CommandLine(entry.to.split())
    for name in new.flags():
        line.put(name, *(value if word == "{}" else word for word in new.values(name) or ()))
    line.attributes.update({name: value if given == "{}" else given for name, given in entry.set.items()})
    if entry.model:
        line.attributes.setdefault(MODEL_FLAGS, {})[flag[2:].replace("-", "_")] = value
