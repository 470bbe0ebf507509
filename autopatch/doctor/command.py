"""Examines the rules in child processes ("surveys"), restarts a child that crashes, and prints the findings."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from autopatch._gate import GATE
from autopatch.base import layout, machine
from autopatch.base.errors import UsageError
from autopatch.base.types import Device
from autopatch.doctor import ascend, flag_report, patchers
from autopatch.doctor.findings import LEVELS, Finding, Fit, Level, RuleResult
from autopatch.doctor.porting import entries
from autopatch.doctor.shell import launches
from autopatch.doctor.shell.text import ScriptError
from autopatch.hardware import devices
from autopatch.table.rules import Rule
from autopatch.table.table import Table

FORMAT = 1
_STEP_TIMEOUT = 300  # seconds
# Importing one of these changes torch, so each gets a process of its own.
_ISOLATED = ("mindspore", "mindspeed", *devices.ADAPTERS)


class _Diagnosis:
    """Collects the results of all child processes."""

    def __init__(self, table: Table, program: list[str], launch: list[str]) -> None:
        self._table, self.program, self.launch = table, program, launch
        self.flags: flag_report.Report | None = None
        self.porting: list[entries.Entry] | None = None
        self.reading: dict[str, Any] | None = None  # how far the program was read, and for which device
        self._imported: list[str] = []  # the libraries' modules and names that the program imports
        self._stand_ins: list[str] = []
        self.device: Device | None = None
        self.versions = machine.installed()
        self.rules: dict[str, RuleResult] = {}
        self.findings: list[Finding] = []
        self._npu_failure: str | None = None
        self._other_patchers: defaultdict[str, list[str]] = defaultdict(list)  # rule names, by patching module
        self._crashed: list[str] = []  # modules and rules

    def run(self) -> None:
        groups: dict[str, list[Rule]] = {"": []}
        for rule in self._table.rules.values():
            package = rule.target.parts[0]
            is_isolated = package in _ISOLATED and GATE.find_unhooked(package, None)
            groups.setdefault(package if is_isolated else "", []).append(rule)
        for library, rules in groups.items():
            while not self._survey(library, [rule.name for rule in rules if rule.name not in self.rules]):
                pass
        on = [rule for name, rule in self._table.rules.items() if self.rules[name]["status"] in ("fits", "misfit")]
        self.findings += ascend.findings(self.versions, self._npu_failure, self._table.options.device or "auto")
        self.findings += patchers.findings(
            on, self._other_patchers, self._imported, " ".join(self.program), self._stand_ins
        )
        self.findings = sorted(dict.fromkeys(self.findings), key=lambda finding: LEVELS.index(finding.level))

    def _survey(self, library: str, names: list[str]) -> bool:
        """Examines these rules in a child process. Returns False if it crashed; the next then skips the cause."""
        folder = os.path.dirname(os.path.realpath(self.program[0])) if len(self.program) == 1 else os.getcwd()
        program = self.program if self.porting is None else []
        job: dict[str, Any] = {
            "library": library,
            "rules": names,
            "crashed": self._crashed,
            "folder": folder,
            "program": program,
        }
        is_unread = self.launch and self.flags is None
        job["launch"] = [self.launch[0], self.launch[1:], dict(os.environ)] if is_unread else []
        options = replace(self._table.chosen, strict=False, check=False, log="quiet")
        records, ending = _run_survey(job, options.as_environment())
        state: dict[str, Any] = {}
        for record in records:
            state.update(record)
            self._take(record, is_main=not library)
        if state.get("done"):
            return True
        if "usage" in state:
            raise UsageError(state["usage"])
        if module := state.get("importing"):
            own = [name for name, rule in self._table.rules.items() if not rule.built_in]
            own = [name for name in own if module in self._table.rules[name].target.possible_modules()]
            also = f" The code of {', '.join(own)} loads with it, and may be the cause." if own else ""
            self._crashed.append(module)
            self._broken(module, f"Python {ending} while it was imported.{also}")
        elif (name := state.get("step")) and name not in self.rules:
            problem, target = f"Python {ending} while its code loaded.", self._table.rules[name].target.text
            self._crashed.append(name)
            self.rules[name] = {"id": name, "target": target, "status": "misfit", "reason": problem, "fingerprints": {}}
            self.findings.append(Finding("fault", name, problem, f"Fix its code, or give --disable {name}"))
        else:
            stage = "while it read the project" if "device" in state else "before it had imported a library"
            raise UsageError(f"doctor cannot go on: its Python {ending} {stage}.")
        return False

    def _take(self, record: dict[str, Any], is_main: bool) -> None:
        if "rule" in record:
            self.rules[record["rule"]["id"]] = record["rule"]
            self.findings += (Finding(*fields) for fields in record["findings"])
            for module in record["other_patchers"] if record["rule"]["status"] != "off" else ():
                self._other_patchers[module].append(record["rule"]["id"])
        elif "porting" in record:
            self.porting = [entries.Entry(*fields) for fields in record["porting"]]
            self.reading, self._imported = {"name": " ".join(self.program), **record["program"]}, record["libraries"]
        elif "launch" in record:
            self.flags = flag_report.Report.from_json(record["launch"])
            self.findings += self.flags.gaps(self.launch[0])
        elif "broken" in record:
            self._broken(record["broken"], f"Importing it raises {record['error']}")
        elif "device" in record and is_main:
            self.device, self._npu_failure = record["device"], record["npu_failure"]
            if record["device_error"]:
                problem, _, advice = record["device_error"].rpartition(". ")
                self.findings.append(Finding("fault", "device", f"The {problem}.", advice))
        elif "done" in record and is_main:
            # An adapter gives its own version for each library that it stands in for.
            self.versions.update({} if self.device == "mindspore" else record["versions"])
            self._stand_ins = record["stand_ins"]
            for module in record["patchers"]:
                self._other_patchers.setdefault(module, [])

    def _broken(self, module: str, problem: str) -> None:
        advice = "Its rules were not examined. Repair it or remove it: another library may import it too."
        self.findings.append(Finding("fault", module, problem, advice))


def _run_survey(job: dict[str, Any], variables: dict[str, str]) -> tuple[list[dict[str, Any]], str]:
    """Runs one child process, and returns the records that it logged and a description of how it ended."""
    # Like a script, the child must not have the working directory on its path. It must import this same autopatch.
    start = (
        f"import sys; sys.path[:] = {[*sys.path, os.path.dirname(layout.PACKAGE)]!r}; "
        "from autopatch.doctor.survey import main; main()"
    )
    with tempfile.TemporaryDirectory(prefix="autopatch-") as folder, tempfile.TemporaryFile() as output:
        log = Path(folder, "log")
        log.touch()
        variables = {**os.environ, **variables, "AUTOPATCH": "0"}
        child = subprocess.Popen(
            [sys.executable, "-c", start], env=variables, stdin=subprocess.PIPE, stdout=output, stderr=output
        )
        try:
            ending = _wait(child, json.dumps({**job, "log": str(log)}).encode(), log)
        finally:
            child.kill()
            child.wait()
        output.seek(0)
        last = output.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
        records = [json.loads(line) for line in log.read_text("utf-8").split("\n")[:-1]]
    return records, ending + (f' (last output: "{last}")' if last else "")


def _wait(child: subprocess.Popen[bytes], job: bytes | None, log: Path) -> str:
    """Waits for the child for as long as its log keeps growing, and describes how it ended."""
    size = -1
    while size < (size := log.stat().st_size):
        try:
            child.communicate(job, timeout=_STEP_TIMEOUT)
        except subprocess.TimeoutExpired:
            job = None
            continue
        status = child.returncode
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    return f"hung for {_STEP_TIMEOUT} s"


def run(table: Table, program: list[str], as_json: bool) -> int:
    """Prints the findings and returns the exit status: 1 for a fault, or for a warning under ``--strict``.

    ``program`` is a script's name, or "-m" and a module's, or a shell script's name and arguments, or empty.
    """
    if len(program) == 1 and program != ["-m"] and not os.path.isfile(program[0]):
        raise UsageError(f"there is no script {program[0]}.")
    is_launch = bool(program) and launches.is_shell_script(program[0])
    if is_launch:
        try:
            launches.read(program[0], program[1:])  # the child reads it again, but this error need not wait for torch
        except ScriptError as error:
            raise UsageError(f"cannot read {error}") from None
    elif len(program) > 1 + (program[:1] == ["-m"]) or program == ["-m"]:
        raise UsageError('"autopatch doctor" takes at most the name of a script, or -m MODULE, and does not run it.')
    diagnosis = _Diagnosis(table, [], program) if is_launch else _Diagnosis(table, program, [])
    diagnosis.run()
    porting, flags = diagnosis.porting or [], diagnosis.flags
    findings = [*diagnosis.findings, *entries.findings(porting), *(flags.findings() if flags else ())]
    findings.sort(key=lambda item: LEVELS.index(item.level))
    levels = Counter(finding.level for finding in findings)
    has_failed = bool(levels["fault"] or (levels["warning"] and table.options.strict))
    rules = [diagnosis.rules[name] for name in table.rules]
    if as_json:
        facts = {"format": FORMAT, "ok": not has_failed, "device": diagnosis.device, "versions": diagnosis.versions}
        lists = {"findings": [item._asdict() for item in findings], "porting": [item._asdict() for item in porting]}
        launch = flags and {"name": program[0], **flags.as_json()}
        print(json.dumps({**facts, "program": diagnosis.reading, "launch": launch, **lists, "rules": rules}, indent=1))
    else:
        print(_text(diagnosis, rules, levels, table.options.log == "verbose"))
    return int(has_failed)


def _text(diagnosis: _Diagnosis, rules: list[RuleResult], levels: Counter[Level], is_verbose: bool) -> str:
    statuses = Counter(rule["status"] for rule in rules)
    meanings: dict[Fit, str] = {
        "fits": "fit", "off": "fit but are off", "misfit": "do not fit", "unexamined": "were not examined",
    }  # fmt: skip
    counts = ", ".join(f"{statuses[status]} {meaning}" for status, meaning in meanings.items() if statuses[status])
    lines = [machine.describe(diagnosis.versions), f"device: {diagnosis.device}"]
    lines.append(f"rules: {counts}" + " (-v says why)" * (not is_verbose))
    if is_verbose:
        lines += (f"  {rule['status']:10}  {rule['id']}  {rule['reason']}".rstrip() for rule in rules)
    if diagnosis.porting is not None and (reading := diagnosis.reading):
        verdicts = Counter(entry.verdict for entry in diagnosis.porting)
        counts = ", ".join(f"{verdict} {verdicts[verdict]}" for verdict in entries.VERDICTS if verdicts[verdict])
        read = f"{reading['name']} on {reading['device']}: {reading['files']} file{'s' * (reading['files'] != 1)} read"
        lines.append(f"{read}; {counts or 'nothing CUDA-only found'}")
        if reading["unfollowed"]:
            lines.append(f"imports by a computed name were not followed: {', '.join(reading['unfollowed'])}")
        lines += entries.text(diagnosis.porting)
    if diagnosis.flags:
        lines += diagnosis.flags.text(diagnosis.launch[0])
    for level, subject, problem, advice in diagnosis.findings:
        lines += ["", f"{level}: {subject}", f"  {problem}", f"  {advice}"]
    totals = [f"{levels[level] or 'no'} {level}{'s' * (levels[level] != 1)}" for level in LEVELS[:2]]
    return "\n".join([*lines, "", f"{', '.join(totals).capitalize()}."])
