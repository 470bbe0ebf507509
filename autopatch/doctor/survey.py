"""Is doctor's child process, which imports the libraries. It logs each step first, so that a crash can be traced."""

from __future__ import annotations

import importlib
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from autopatch._gate import GATE
from autopatch.base import layout, machine
from autopatch.base.errors import RuleProblem, UsageError
from autopatch.base.types import Device, Requested
from autopatch.doctor import flags, patchers
from autopatch.doctor.examine import Examination, Unloadable, describe_error
from autopatch.doctor.porting import catalogue, walk
from autopatch.doctor.porting.libraries import Libraries
from autopatch.doctor.shell import launches
from autopatch.engine import stand_ins
from autopatch.hardware import devices
from autopatch.runtime import current
from autopatch.runtime.host import TrainingHost
from autopatch.runtime.messages import Messages
from autopatch.table.options import Options
from autopatch.table.rules import Rule
from autopatch.table.table import Table


class _SilentMessages(Messages):
    def announce(self, device: Requested) -> None:
        pass

    def warn(self, message: str) -> None:
        pass


class _TolerantHost(TrainingHost):
    """Goes on after a rule has failed, and leaves the cause in the rule's state."""

    checks_reliance = False  # Examination compares ``relies_on`` itself, and must see the rule applied

    def failed(self, rule: Rule, problem: RuleProblem) -> None:
        pass


class _CpuFallback(devices.Choice):
    """Falls back to the CPU if the requested device is not available, and keeps the error for doctor to report."""

    device_error: str | None = None

    def get(self) -> Device:
        try:
            return super().get()
        except UsageError as error:
            self.device_error, self.requested = str(error), "auto" if devices.adapter() else "cpu"
            return super().get()


class Survey:
    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._unloadable: dict[str, BaseException] = {name: ImportError() for name in job["crashed"]}
        self._run = run = current.Run(Table(Options.from_environment()), _TolerantHost)
        run.messages = _SilentMessages(run.table)
        run.device = self._choice = _CpuFallback(run.device.requested)
        current.begin(run, [rule for rule in run.table.rules.values() if rule.name not in job["crashed"]])
        run.session.catch_up(run.session.states)

    def run(self) -> None:
        requested = self._choice.requested
        device = self._device()
        if self._job["launch"]:
            self._read_launch(*self._job["launch"])
        if self._job["program"]:
            self._read_program(device if requested == "auto" else requested)
        own = {(rule.code_module or "").partition(".")[0] for rule in self._run.session.states}
        rules = [rule for rule in self._run.session.states if rule.name in self._job["rules"]]
        for rule in sorted(rules, key=lambda rule: rule.finder is not None):  # libraries must not meet the stand-ins
            self._write(step=rule.name)
            found = Examination(self._run, rule, self._load)
            found.run(device)
            other_patchers = [name for name in found.other_patchers if name.partition(".")[0] not in own]
            entry = {"id": rule.name, "target": rule.target.text, "status": found.status, "reason": found.reason}
            self._write(
                rule={**entry, "fingerprints": found.fingerprints},
                findings=found.findings,
                other_patchers=[name for name in other_patchers if not name.startswith("_autopatch_rules")],
            )
        served = [rule.target.path for rule in self._run.session.states if rule.finder and stand_ins.is_loaded(rule)]
        served += filter(layout.is_ours, patchers.loaded())
        self._write(versions=machine.installed(), patchers=patchers.loaded(), stand_ins=served, done=True)

    def _read_program(self, device: Device) -> None:
        """Logs the porting report of a script, or of ``-m`` and a module."""
        try:
            report = walk.read(self._job["program"], self._job["folder"], Libraries(self._run, device, self._importing))
        except UsageError as error:
            self._write(usage=str(error))
            os._exit(0)
        program = {"device": device, "files": report.files, "unfollowed": report.unfollowed}
        self._write(porting=report.entries, program=program, libraries=report.libraries)

    def _read_launch(self, file: str, arguments: list[str], environment: dict[str, str]) -> None:
        self._write(launch=flags.examine(launches.read(file, arguments, environment), self._load))

    @contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        if any(prefix in self._job["crashed"] for prefix in catalogue.prefixes(name)):
            raise RuntimeError("Python crashed while it was imported")
        self._write(importing=name)
        try:
            yield
        finally:
            self._write(importing=None)

    def _device(self) -> Device:
        # Without PyTorch, the libraries import only after a MindSpore adapter has installed itself as torch.
        installed = [name for name in ("torch", *devices.ADAPTERS) if GATE.find_unhooked(name, None)]
        if first := self._job["library"] or next(iter(installed), None):
            with suppress(Unloadable):
                self._load(first)
        device = self._choice.get()
        self._write(device=device, device_error=self._choice.device_error, npu_failure=self._choice.npu_failure)
        return device

    def _load(self, name: str) -> None:
        for parent in (name[:end] for end, letter in enumerate(f"{name}.") if letter == "."):
            if parent not in self._unloadable and sys.modules.get(parent) is None:
                self._write(importing=parent)
                try:
                    importlib.import_module(parent)
                except (Exception, SystemExit) as error:
                    self._unloadable[parent] = error
                    if "." not in parent or parent == "megatron.core":
                        self._write(broken=parent, error=describe_error(error))
                self._write(importing=None)
            if parent in self._unloadable:
                raise Unloadable(parent, self._unloadable[parent])

    def _write(self, **record: Any) -> None:
        with open(self._job["log"], "a", encoding="utf-8") as log:
            log.write(json.dumps(record) + "\n")


def main() -> None:
    job = json.load(sys.stdin)
    sys.path.append(job["folder"])
    warnings.simplefilter("ignore")
    Survey(job).run()
    os._exit(0)  # the libraries take a second to unload
