"""Builds and writes the JSON report, which gives the status of every rule."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TypedDict

from autopatch._gate import GATE
from autopatch.base import outcomes, process, versions
from autopatch.base.errors import nearest
from autopatch.base.types import Requested, Status
from autopatch.checks.check_log import CheckEntry
from autopatch.engine.state import RuleState
from autopatch.runtime import job
from autopatch.runtime.current import Run
from autopatch.table.rules import Value

FORMAT = 1


class RuleEntry(TypedDict):
    id: str
    target: str
    status: Status
    reason: str
    calls: int | None


class Report(TypedDict):
    """Is the JSON that ``--report`` writes and ``status()`` returns. docs/running.md describes each key."""

    format: int
    device: Requested | None
    rank: int | None
    program: str
    versions: dict[str, str]
    cp: int
    settings: dict[str, Value]
    rules: list[RuleEntry]
    layers: list[outcomes.LayerEntry]
    whole: list[outcomes.WholeEntry]
    fallbacks: list[outcomes.FallbackEntry]
    checks: list[CheckEntry]
    warnings: list[str]


def build(run: Run) -> Report:
    device, states = run.device.if_known(), run.session.states
    packages = {name for rule in states for name in (rule.target.parts[0], *rule.requires)}
    imported = filter(versions.is_imported, sorted({*packages, "torch_npu", "megatron-core"}))
    found = {name: version for name in ("python", "autopatch", *imported) if (version := versions.version_of(name))}
    rules = []
    for rule, state in states.items():
        status, reason = state.status, state.reason
        if status == "waiting" and device and (reason := run.table.why_not_on(device, rule)):
            status = "skipped"
        elif status == "waiting":
            reason = _why_waiting(state)
        rules.append(
            RuleEntry(id=rule.name, target=rule.target.text, status=status, reason=reason, calls=state.tally.calls)
        )
    return {
        "format": FORMAT,
        "device": device or run.device.requested,
        "rank": process.rank_in_job(),
        "program": _program(),
        "versions": found,
        "cp": run.table.cp,
        "settings": dict(run.table.settings),
        "rules": rules,
        "layers": outcomes.layers(),
        "whole": outcomes.whole(),
        "fallbacks": outcomes.fallbacks(),
        "checks": run.checks.entries(),
        "warnings": list(run.messages.warnings),
    }


def while_inactive() -> Report:
    return Report(
        format=FORMAT, device=None, rank=process.rank_in_job(), versions={}, cp=1, settings={}, rules=[], layers=[],
        program=_program(), whole=[], fallbacks=[], checks=[], warnings=[],
    )  # fmt: skip


def _program() -> str:
    """Returns the script that this process runs, without its arguments, which may hold secrets."""
    return str(sys.argv[0]) if type(sys.argv) is list and sys.argv else ""


def _why_waiting(state: RuleState) -> str:
    if state.awaited in sys.modules:
        return f"{state.awaited} has not finished loading, or was loaded without the import system"
    return f"{state.awaited} was never imported"


def closing_warnings(run: Run) -> list[str]:
    """Returns a warning for each rule or option that the user asked for and that had no effect."""
    warnings = []
    device = run.device.if_known()
    for rule, state in run.session.states.items():
        if state.status != "waiting" or rule.built_in or (device and run.table.why_not_on(device, rule)):
            continue
        top = rule.target.parts[0]
        if state.awaited in sys.modules:
            warnings.append(f"{rule} was never applied: {_why_waiting(state)}.")
        elif not (rule.optional or rule.requires or rule.action == "add" or _is_installed(top)):
            import pkgutil

            hint = nearest(top, (module.name for module in pkgutil.iter_modules()))
            state.settle("missing", f'there is no module "{top}".{hint}')
            warnings.append(f"{rule} was never applied: {state.reason}")
    for pattern in run.table.options.enable or ():
        states = [run.session.states[rule] for rule in run.table.select(pattern)]
        if not any(state.status == "applied" and state.tally.calls != 0 for state in states):
            warnings.append(f'"{pattern}" was enabled, but none of its rules ran.')
    cp_packs = {pack.name for pack in run.table.packs if pack.traits.context_parallel}
    was_split = any(entry["fused"] and entry["rule"].partition(".")[0] in cp_packs for entry in outcomes.layers())
    if run.table.cp > 1 and process.rank_in_job() is not None and not was_split:
        warnings.append(f'--cp {run.table.cp} split no sequence. The report has any reasons under "layers".')
    if run.table.options.check and run.checks.is_empty():
        warnings.append(
            "--check compared nothing: no kernel, and no rule with check = true, took a call that it could."
        )
    return warnings


def _is_installed(package: str) -> bool:
    return package in sys.modules or GATE.find_unhooked(package, None) is not None


class ReportFile:
    """Writes the report. All processes of a job inherit the path, so none may overwrite a more useful report."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._at_start = self._stamp()

    def write(self, report: Report, is_idle: bool) -> None:
        """Writes this rank's file. An idle process, which imported no patched package, overwrites none."""
        import json

        stem, extension = os.path.splitext(self._path)
        path = f"{stem}.{report['rank']}{extension}" if report["rank"] else self._path
        if is_idle and os.path.exists(path):
            return
        if report["rank"] is None and not job.has_trained() and self._stamp() != self._at_start:
            with suppress(OSError, ValueError, LookupError, TypeError), open(path, encoding="utf-8") as file:
                if json.load(file)["rank"] is not None:  # this process started the ranks, on other machines
                    return
        try:
            _write_atomically(path, json.dumps(report, indent=1) + "\n")
        except OSError as error:
            process.say(f"cannot write the report to {path}: {error.strerror}.")

    def _stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            stat = os.stat(self._path)
            return stat.st_ino, stat.st_mtime_ns
        return None


def _write_atomically(path: str, text: str) -> None:
    if os.path.exists(path) and not os.path.isfile(path):  # /dev/stderr or a pipe is not ours to replace
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
        return
    path = os.path.realpath(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = f"{path}.{os.getpid()}.tmp"
    try:
        with open(temporary, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(temporary)
