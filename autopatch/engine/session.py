"""One activation: takes each module from the gate, and hands it to the rules that watch it."""

from __future__ import annotations

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from itertools import count
from types import CodeType, ModuleType
from typing import Any

import wrapt

from autopatch._gate import GATE
from autopatch.base import process
from autopatch.base.errors import AutopatchError, UsageError
from autopatch.checks.check_log import CheckLog
from autopatch.engine import loading, rule_code
from autopatch.engine.attempt import Attempt
from autopatch.engine.ledger import Ledger
from autopatch.engine.state import RuleState
from autopatch.hardware import devices, npu_plugin
from autopatch.runtime import report
from autopatch.runtime.messages import Messages
from autopatch.runtime.stop import exit_now, stop_run
from autopatch.table.rules import Rule
from autopatch.table.table import Table


class Session:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.messages = Messages(table)
        self.ledger = Ledger()
        self.checks = CheckLog()
        self.states: dict[Rule, RuleState] = {}
        self.device = devices.Choice(table.options.device or "auto")
        self.loads: Counter[str] = Counter()
        self.saw_a_module = False
        self.checks_reliance = True  # doctor does that itself, and examines the rule either way
        self._report = report.ReportFile(table.options.report) if table.options.report else None
        self._watchers: defaultdict[str, dict[RuleState, None]] = defaultdict(dict)
        # Their bodies have run, though the import system will call them unfinished until we return.
        self._delivering: set[str] = set()
        self._finished_in: int | None = None
        self._stopped = False
        self._orders = count()

    def watch(self, rules: Iterable[Rule]) -> None:
        """Starts to watch for these rules' targets. It imports nothing."""
        GATE.watched.update(devices.PACKAGES)
        for rule in rules:
            state = self.states[rule] = RuleState(rule, next(self._orders))
            if reason := self.table.why_off(rule):
                state.settle("skipped", reason)
            elif rule_code.mark_of(rule) in rule_code.RUNNING_IN_PARENT:
                state.settle("skipped", "this process was started by the rule's own code, while it loaded")
            else:
                for name in rule.target.possible_modules():
                    self._watch(name, state)

    def catch_up(self, rules: Iterable[Rule]) -> None:
        """Patches those of the rules' targets that have loaded already."""
        for name in filter(self.is_loading, devices.PACKAGES):
            self._deliver_when_done(name)
        if present := self._with_package_present(rules):
            self._handle(present)

    def _with_package_present(self, rules: Iterable[Rule]) -> list[RuleState]:
        states = (self.states[rule] for rule in rules if rule.target.parts[0] in sys.modules)
        return [state for state in states if state.status == "waiting"]

    def forget(self, rules: Collection[Rule]) -> None:
        """Takes rules back. What an ``add`` or an ``after_import`` has done stays."""
        for rule in rules:
            state = self.states.pop(rule)
            self.table.remove(rule)
            for watchers in self._watchers.values():
                watchers.pop(state, None)
        Attempt(self).retract(rules)

    def is_loading(self, name: str) -> bool:
        return name not in self._delivering and loading.is_running_its_body(name)

    def cannot_finish_now(self, name: str) -> bool:
        """Waits for a module that another thread is importing. True if it is this thread, or that would deadlock."""
        if self.is_loading(name):
            with suppress(ImportError):
                __import__(name)
        return self.is_loading(name)

    def deliver(self, name: str) -> None:
        """Called by the gate when a watched module's body has run."""

        def hook(_module: ModuleType) -> None:
            self.loads[name] += 1
            self._delivering.add(name)
            try:
                self._handle(self._watchers.get(name, ()))
            finally:
                self._delivering.discard(name)

        if sys.modules.get(name) is not None:
            with self._stopping_the_run():
                # wrapt's hooks fire once, so each load of a module arms a new one.
                wrapt.register_post_import_hook(hook, name)

    def excuses(self, name: str, module: ModuleType, error: Exception) -> bool:
        """Called by the gate when a watched module's body has raised. True if the import is to go on."""
        if name != npu_plugin.NAME or "torch" not in sys.modules:
            return False
        self.device.npu_failure = str(error)
        if npu_plugin.stands_aside(module):
            return True
        with self._stopping_the_run():
            self._handle(self._watchers.get(name, ()))  # rules on torch have been waiting for it
        return False

    def code_for_main(self, name: str, loader: Any, code: CodeType) -> CodeType:
        from autopatch.engine.main_module import with_hook

        depth = name.count(".") + 1
        wanted = {part for s in self._watchers.get(name, ()) for part in s.rule.target.parts[depth : depth + 1]}
        source = loader.get_source(name) if name in self._watchers else None
        return code if source is None else with_hook(name, source, code.co_filename, wanted)

    def deliver_main(self, name: str, module: Any) -> None:
        with self._stopping_the_run():
            self._handle(self._watchers[name], {name: module})

    def spec_of_added(self, name: str) -> ModuleSpec | None:
        """For a module that no finder has: the spec of the one that an ``add`` rule gives."""
        device = self.device.if_known() if name in self._watchers else None
        for state in self._watchers.get(name, ()):
            rule = state.rule
            is_off = state.status == "skipped" or (device and self.table.why_not_on(device, rule))
            if rule.adds_module and rule.target.path == name and not is_off:
                return ModuleSpec(name, _AddedModuleLoader(self, state))  # type: ignore[arg-type]
        return None

    def provide(self, state: RuleState) -> None:
        name = state.rule.target.path
        del sys.modules[name]  # the empty module that the import system made
        with self._stopping_the_run():
            Attempt(self).add_module(state)
        if name not in sys.modules:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        self.deliver(name)

    def wait_for(self, module: str, state: RuleState) -> None:
        state.awaited = module
        self._watch(module, state)
        if self.is_loading(module):
            self._deliver_when_done(module)
        elif sys.modules.get(module) is not None:  # another thread has just finished it
            state.look_again()

    def finish(self) -> None:
        """At exit: the warnings that only the whole run can give, and the report."""
        if self._finished_in == os.getpid() or process.is_launcher() or process.is_helper():
            return
        self._finished_in = os.getpid()
        is_idle = not (self.saw_a_module or process.is_main() or self._with_package_present(self.states))
        warnings = [] if is_idle or self._stopped else report.closing_warnings(self)
        self.messages.summarise(self.checks)
        for warning in warnings:
            self.messages.warn_at_exit(warning)
        if self._report:
            self._report.write(report.build(self), is_idle)
        if warnings and self.table.options.strict:
            exit_now(1)

    def _watch(self, name: str, state: RuleState) -> None:
        self._watchers[name][state] = None
        GATE.watched.add(name)

    def _deliver_when_done(self, name: str) -> None:
        loading.when_done(name, lambda: self.deliver(name) if GATE.session is self else None)

    @contextmanager
    def _stopping_the_run(self) -> Iterator[None]:
        try:
            yield
        except AutopatchError as error:
            self._stopped = True
            stop_run(str(error), 2 if isinstance(error, UsageError) else 1, self.finish)

    def _handle(self, watchers: Iterable[RuleState], running: dict[str, Any] | None = None) -> None:
        if not self.saw_a_module:
            self.saw_a_module = True
            process.claim()
        if self.device.npu_failure is not None:
            npu_plugin.hide()  # each time, as the import system forgets the name of a module that raised
        if not any(map(self.is_loading, devices.PACKAGES)):
            if "torch" in sys.modules:
                device = self.device.get()  # a device that is not there is an error even if no rule needs it
                if device == "mindspore" and self.table.cp > 1:
                    raise UsageError("--cp needs PyTorch, and the device is mindspore.")
            if certain := self.device.if_certain():
                self.messages.announce(certain)
            if (fallback_warning := self.device.fallback_warning()) and not process.is_helper():
                self.messages.warn(fallback_warning)
        states = sorted(watchers, key=lambda state: state.order)
        while states := [state for state in states if state.begin()]:
            try:
                Attempt(self, running).run(states)
            finally:
                states = [state for state in states if state.end()]


class _AddedModuleLoader:
    def __init__(self, session: Session, state: RuleState) -> None:
        self._session, self._state = session, state

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._session.provide(self._state)
