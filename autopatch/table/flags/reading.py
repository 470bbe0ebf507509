"""Says what each of MindSpeed's flags on a command line means here, and rewrites that line for Megatron."""

from __future__ import annotations

import copy
import importlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autopatch.table.flags import entries
from autopatch.table.flags.command_line import CommandLine, Refused
from autopatch.table.flags.entries import Entry, Kind


@dataclass(frozen=True)
class Finding:
    flag: str
    given: str  # the flag with its values
    kind: Kind
    why: str
    becomes: str = ""  # Megatron's flags and autopatch's settings that take its place
    warn: bool = False  # it is translated, but not to exactly what MindSpeed computes


@dataclass(frozen=True)
class Reading:
    findings: list[Finding]
    argv: list[str]  # for Megatron's parser; a flag that the table does not know is still in it
    attributes: dict[str, Any] = field(default_factory=dict)  # to set on the parsed arguments
    features: dict[str, Any] = field(default_factory=dict)  # for autopatch to build into the model

    def of_kind(self, kind: Kind) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == kind]


def read(argv: Sequence[str], defined: Mapping[str, Any] | None = None) -> Reading:
    """Reads the arguments that follow the program's name.

    ``defined`` has the argparse action of each flag of the program's own parser. Those flags, and their choices, keep
    the meaning that the program gives them. A command line with nothing of MindSpeed's comes back unchanged.
    """
    line, defined = CommandLine(argv), defined or {}
    unsettled = {flag for flag in entries.usages() if flag not in defined}

    def applies(entry: Entry, flag: str) -> bool:
        if flag not in entry.megatron:
            return flag in unsettled and entry.matches(flag, line)
        choices = getattr(defined.get(flag), "choices", None) or ()
        return entry.matches(flag, line) and not (entry.values and set(line.values(flag) or ()) <= set(choices))

    candidates = [(entry, flag) for entry in entries.entries() for flag in entry.names()]
    has_added_value = any(entry.values and applies(entry, flag) for entry, flag in candidates)
    if unsettled.isdisjoint(line.flags()) and not has_added_value:
        return Reading([], list(argv))
    findings, left_out = [], set()
    for entry, flag in candidates:
        if flag not in left_out and applies(entry, flag) and (finding := _apply(entry, flag, line, defined)):
            findings.append(finding)
            if flag not in entry.megatron or finding.kind == "refused":
                left_out.add(flag)
    return Reading(findings, line.words(without=left_out), line.attributes, line.features)


def _apply(entry: Entry, flag: str, line: CommandLine, defined: Mapping[str, Any]) -> Finding | None:
    """Changes the line as the entry says. Returns None for a flag of Megatron's that turns out to need no change."""
    values, before = line.values(flag) or [], copy.deepcopy(line)
    given = shlex.join([flag, *values])
    try:
        value = " ".join(values) if flag in entry.megatron else entries.usages()[flag].parse(values)
    except ValueError as wanted:
        return Finding(flag, given, "refused", f"It takes {wanted}.")
    try:
        _translate(entry, value, line)
        warning, line.warning = line.warning, ""
    except Refused as cause:
        return Finding(flag, given, "refused", str(cause))
    except (ArithmeticError, OSError, ValueError) as cause:
        return Finding(flag, given, "refused", f"It cannot be computed from this command line ({cause}).")
    if lacking := [name for name in line.flags() if defined and name not in (*defined, *before.flags())]:
        line.drop(*(lacking := [name for name in lacking if name not in entries.usages()]))
    if lacking:
        return Finding(flag, given, "refused", f"It needs {lacking[0]}, which this release of Megatron lacks.")
    becomes, warns = _changes(before, line, flag), entry.warn or bool(warning)
    if flag in entry.megatron and entry.kind == "translated" and vars(before) == vars(line) and not warns:
        return None
    return Finding(flag, given, entry.kind, f"{entry.why} {warning}".strip(), becomes, warns)


def _translate(entry: Entry, value: Any, line: CommandLine) -> None:
    def filled(given: Any) -> Any:
        return value if given == "{}" else given

    if entry.code:
        module, _, function = entry.code.partition(":")
        getattr(importlib.import_module(f"{__package__}.{module}"), function)(line)
    line.drop(*entry.drop)
    new = CommandLine(entry.to.split())
    for name in new.flags():
        line.put(name, *map(filled, new.values(name) or ()))
    line.attributes.update({name: filled(given) for name, given in entry.set.items()})
    line.features.update({name: filled(given) for name, given in entry.build.items()})


def _changes(before: CommandLine, after: CommandLine, flag: str) -> str:
    changed = [name for name in after.flags() if after.values(name) != before.values(name)]
    parts = [shlex.join([name, *(after.values(name) or ())]) for name in changed]
    parts += [f"no {name}" for name in before.flags() if name not in after and name != flag]
    for old, new in ((before.attributes, after.attributes), (before.features, after.features)):
        shown = {name: "[...]" if isinstance(value, list) else value for name, value in new.items()}
        parts += [f"{name}={shown[name]}" for name, value in new.items() if old.get(name) != value]
    return ", ".join(parts)
