"""The report: what became of every rule."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from autopatch import __version__
from autopatch._gate import GATE
from autopatch.base import outcomes, process, versions
from autopatch.base.errors import nearest
from autopatch.engine.state import RuleState

if TYPE_CHECKING:
    from autopatch.engine.session import Session

FORMAT = 1


def build(session: Session) -> dict[str, Any]:
    device = session.device.if_known()
    found = {"python": versions.version_of("python"), "autopatch": __version__}
    packages = {name for rule in session.states for name in (rule.target.parts[0], *rule.requires)}
    for name in sorted({*packages, "torch_npu", "megatron-core"}):
        if versions.is_imported(name) and (version := versions.version_of(name)):
            found[name] = version
    rules = []
    for rule, state in session.states.items():
        status, reason = state.status, state.reason
        if status == "waiting" and device and (reason := session.table.why_not_on(device, rule)):
            status = "skipped"
        elif status == "waiting":
            reason = _why_waiting(state)
        rules.append(
            {
                "id": rule.name,
                "target": rule.target.text,
                "status": status,
                "reason": reason,
                "calls": state.tally.calls,
            }
        )
    return {
        "format": FORMAT,
        "device": device or session.device.requested,
        "rank": process.rank(),
        "versions": found,
        "cp": session.table.cp,
        "settings": dict(session.table.settings),
        "rules": rules,
        "layers": outcomes.layers(),
        "fallbacks": outcomes.fallbacks(),
        "checks": session.checks.entries(),
        "warnings": list(session.messages.warnings),
    }


def while_inactive() -> dict[str, Any]:
    lists: dict[str, list[object]] = {name: [] for name in ("rules", "layers", "fallbacks", "checks", "warnings")}
    return {"format": FORMAT, "device": None, "rank": process.rank(), "versions": {}, "cp": 1, "settings": {}, **lists}


def _why_waiting(state: RuleState) -> str:
    if state.awaited in sys.modules:
        return f"{state.awaited} has not finished loading, or was loaded without the import system"
    return f"{state.awaited} was never imported"


def closing_warnings(session: Session) -> list[str]:
    """Rules that the user asked for and that silently did nothing."""
    warnings = []
    device = session.device.if_known()
    for rule, state in session.states.items():
        if state.status != "waiting" or rule.built_in or (device and session.table.why_not_on(device, rule)):
            continue
        top = rule.target.parts[0]
        if state.awaited in sys.modules:
            warnings.append(f"{rule} was never applied: {_why_waiting(state)}.")
        elif not (rule.optional or rule.requires or rule.action == "add" or _is_installed(top)):
            import pkgutil

            hint = nearest(top, (module.name for module in pkgutil.iter_modules()))
            state.settle("missing", f'there is no module "{top}".{hint}')
            warnings.append(f"{rule} was never applied: {state.reason}")
    for pattern in session.table.options.enable or ():
        states = [session.states[rule] for rule in session.table.select(pattern)]
        if not any(state.status == "applied" and state.tally.calls != 0 for state in states):
            warnings.append(f'"{pattern}" was enabled, but none of its rules ran.')
    was_split = any(entry["fused"] and entry["rule"].startswith("context-parallel") for entry in outcomes.layers())
    if session.table.cp > 1 and process.rank() is not None and not was_split:
        warnings.append(f'--cp {session.table.cp} split no sequence. The report has any reasons under "layers".')
    if session.table.options.check and session.checks.is_empty():
        warnings.append(
            "--check compared nothing: no kernel, and no rule with check = true, took a call that it could."
        )
    return warnings


def _is_installed(package: str) -> bool:
    return package in sys.modules or GATE.find_unhooked(package, None) is not None


class ReportFile:
    """Every process of a job inherits the path. This keeps each from overwriting a better report."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._at_start = self._stamp()

    def write(self, report: dict[str, Any], is_idle: bool) -> None:
        import json

        stem, extension = os.path.splitext(self._path)
        path = f"{stem}.{report['rank']}{extension}" if report["rank"] else self._path
        if is_idle and os.path.exists(path):
            return
        if report["rank"] is None and self._stamp() != self._at_start:
            with suppress(OSError, ValueError, LookupError, TypeError), open(path, encoding="utf-8") as file:
                if json.load(file)["rank"] is not None:  # this process started the ranks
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
