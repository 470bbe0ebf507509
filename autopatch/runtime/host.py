"""Adapts the patching engine to a training job: its device, its ranks, its messages and its report."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any, NoReturn

from autopatch.base import layout, process
from autopatch.base.errors import AutopatchError, RuleProblem, Skipped, UsageError, Wait
from autopatch.base.types import Function
from autopatch.engine.counting import Tally
from autopatch.engine.host import Host
from autopatch.hardware import devices, npu_plugin
from autopatch.rebind.slots import namespace
from autopatch.runtime import forwarding, job, report
from autopatch.runtime.current import Run
from autopatch.runtime.stop import exit_now, stop_run
from autopatch.table.rules import Rule


class TrainingHost(Host):
    """Sets the engine's policy for a training job. The base class documents each method."""

    packages = devices.PACKAGES

    def __init__(self, run: Run) -> None:
        self._run, self._table = run, run.table
        self._report = report.ReportFile(path) if (path := run.table.options.report) else None
        self._saw_a_module = False
        self._stopped = False
        self._finished_in: int | None = None

    def why_off(self, rule: Rule) -> str:
        return self._table.why_off(rule)

    def why_off_so_far(self, rule: Rule) -> str:
        device = self._run.device.if_known()
        return self._table.why_not_on(device, rule) if device else ""

    def before_rules(self) -> None:
        choice = self._run.device
        if not self._saw_a_module:
            self._saw_a_module = True
            process.mark_as_training_process()
        if choice.npu_failure is not None:
            npu_plugin.hide()  # each time, as the import system forgets the name of a module that raised
        if any(map(self._run.session.watchlist.is_loading, self.packages)):
            return
        # A device that is not there is an error even if no rule needs it.
        if "torch" in sys.modules and choice.get() == "mindspore" and self._table.cp > 1:
            raise UsageError("--cp needs PyTorch, and the device is mindspore.")
        if device := choice.if_certain():
            self._run.messages.announce(device)
        if (warning := choice.fallback_warning()) and not process.is_worker():
            self.warn(warning)

    def before_lookup(self, rule: Rule) -> None:
        if rule.built_in and rule.target.parts[0] == npu_plugin.NAME and layout.is_ours(npu_plugin.NAME):
            raise Skipped("torch_npu is not installed")
        # Where "torch" is a MindSpore adapter, even looking up a name in it imports modules, and may raise.
        if devices.adapter() and (reason := self._table.why_not_on("mindspore", rule)):
            raise Skipped(reason)

    def check_conditions(self, rule: Rule) -> None:
        # A built-in rule that --enable forces on applies on any device, but its code still asks for the device.
        if self._table.needs_device(rule) or (rule.built_in and rule.device is not None):
            for name in filter(self._run.session.watchlist.cannot_finish_now, self.packages):
                raise Wait(name)
            if reason := self._table.why_not_on(self._run.device.get(), rule):
                raise Skipped(reason)

    def skips_if_untested(self, rule: Rule) -> bool:
        return self._table.skips_if_untested(rule)

    def make_patch(self, function: Function, original: Any, rule: Rule, tally: Tally) -> Function:
        return forwarding.make_patch(function, original, rule, tally)

    def searches_heap_for(self, original: object) -> bool:
        # Hugging Face's kernels package turns a function into a layer, and builds more from the types of its aliases.
        return "kernel_layer_name" not in namespace(type(original))

    def tolerates(self, name: str, module: ModuleType, error: Exception) -> bool:
        if name != npu_plugin.NAME or "torch" not in sys.modules:
            return False
        self._run.device.npu_failure = str(error)
        if npu_plugin.handle_failed_import(module):
            return True
        self._run.session.try_watchers(name)  # rules on torch have been waiting for it
        return False

    def applied(self, rule: Rule) -> None:
        if not rule.built_in:  # it may be applied long before torch loads, if that ever does
            self._run.messages.announce(self._run.device.if_known() or "auto")

    def failed(self, rule: Rule, problem: RuleProblem) -> None:
        is_harmless = rule.traits.speed_only
        effect = "The stock code runs instead." if is_harmless else f"{rule.target.text} was left unchanged."
        advice = f"Fix the rule, or skip it: AUTOPATCH_DISABLE={rule.name}"
        message = f"{rule} cannot apply.\n  {problem}\n  {effect}\n  {advice}"
        if not is_harmless:
            raise AutopatchError(message) from None
        self.warn(message)

    def warn(self, message: str) -> None:
        self._run.messages.warn(message)

    def detail(self, message: str) -> None:
        self._run.messages.detail(message)

    def stop(self, error: AutopatchError) -> NoReturn:
        self._stopped = True
        stop_run(str(error), 2 if isinstance(error, UsageError) else 1, self.finish)

    def finish(self) -> None:
        """Prints the end-of-run warnings, and writes the report."""
        if self._finished_in == os.getpid():
            return
        self._finished_in = os.getpid()
        run, session = self._run, self._run.session
        if (role := job.role(self._table.options.report)) == "bystander":
            return
        job.record(self._table.options.report)
        is_idle = not (self._saw_a_module or process.is_main() or session.waiting_with_package_present(session.states))
        warnings = [] if is_idle or self._stopped or role == "helper" else report.closing_warnings(run)
        run.messages.summarise(run.checks)
        for warning in warnings:
            run.messages.warn_at_exit(warning)
        if self._report:
            self._report.write(report.build(run), is_idle)
        if warnings and self._table.options.strict:
            exit_now(1)
