"""One activation: takes each module from the gate, and decides what each rule does with it."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

import wrapt

from autopatch import devices
from autopatch._gate import GATE
from autopatch.engine import loading, process, report, rule_code, versions
from autopatch.engine.errors import (
    AutopatchError,
    Missing,
    RuleProblem,
    Skipped,
    StrictError,
    UsageError,
    Wait,
)
from autopatch.engine.ledger import Ledger
from autopatch.engine.messages import Messages, cannot_apply
from autopatch.engine.resolve import Resolver
from autopatch.engine.rules import Reference, Rule
from autopatch.engine.slots import ABSENT, AttributeSlot, Slot
from autopatch.engine.stack import Patch, failure
from autopatch.engine.state import RuleState
from autopatch.engine.stop import exit_now, stop_run
from autopatch.engine.table import Table


class Session:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.messages = Messages(table)
        self.ledger = Ledger()
        self.states: dict[Rule, RuleState] = {}
        self.device = devices.Choice(table.options.device or "auto")
        self.saw_a_module = False
        self._report = report.ReportFile(table.options.report) if table.options.report else None
        self._watchers: defaultdict[str, dict[RuleState, None]] = defaultdict(dict)
        # Their bodies have run, though the import system will call them unfinished until we return.
        self._delivering: set[str] = set()
        self._finished_in: int | None = None
        self._stopped = False

    def watch(self, rules: Iterable[Rule]) -> None:
        """Starts to watch for these rules' targets. It imports nothing."""
        GATE.watched.update(devices.PACKAGES)
        for rule in rules:
            state = self.states[rule] = RuleState(rule, len(self.states))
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

    def forget(self, rule: Rule) -> None:
        """Takes back a rule that could not be applied."""
        state = self.states.pop(rule)
        self.table.remove(rule)
        for watchers in self._watchers.values():
            watchers.pop(state, None)

    def is_loading(self, name: str) -> bool:
        return name not in self._delivering and loading.is_running_its_body(name)

    def deliver(self, name: str, module: ModuleType) -> None:
        """Called by the gate when a watched module's body has run."""

        def hook(_module: ModuleType) -> None:
            self._delivering.add(name)
            try:
                self._handle(self._watchers.get(name, ()), name)
            finally:
                self._delivering.discard(name)

        if sys.modules.get(name) is not None:
            with self._stopping_the_run():
                # wrapt's hooks fire once, so each load of a module arms a new one.
                wrapt.register_post_import_hook(hook, name)

    def code_for_main(self, name: str, loader: Any, code: CodeType) -> CodeType:
        from autopatch.engine.main_module import with_hook

        depth = name.count(".") + 1
        wanted = {part for s in self._watchers.get(name, ()) for part in s.rule.target.parts[depth : depth + 1]}
        source = loader.get_source(name) if name in self._watchers else None
        return code if source is None else with_hook(name, source, code.co_filename, wanted)

    def deliver_main(self, name: str, module: Any) -> None:
        with self._stopping_the_run():
            self._handle(self._watchers[name], name, {name: module})

    def spec_of_added(self, name: str) -> ModuleSpec | None:
        """For a module that no finder has: the spec of the one that an ``add`` rule gives."""
        for state in self._watchers.get(name, ()):
            if state.rule.target.path == name and _adds_module(state.rule) and state.status != "skipped":
                device = self.device.if_known()
                if not (device and self.table.why_not_on(device, state.rule)):
                    return ModuleSpec(name, _AddedModuleLoader(self, state))  # type: ignore[arg-type]
        return None

    def provide(self, state: RuleState) -> None:
        name = state.rule.target.path
        del sys.modules[name]  # the empty module that the import system made
        with self._stopping_the_run(), self._outcome_of(state):
            self._check_conditions(state.rule)
            self._add(state, Slot(sys.modules, name))
        if name not in sys.modules:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        self.deliver(name, sys.modules[name])

    def finish(self) -> None:
        """At exit: the warnings that only the whole run can give, and the report."""
        if self._finished_in == os.getpid() or process.is_launcher() or process.is_helper():
            return
        self._finished_in = os.getpid()
        is_idle = not (self.saw_a_module or process.is_main() or self._with_package_present(self.states))
        warnings = [] if is_idle or self._stopped else report.closing_warnings(self)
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
        loading.when_done(name, lambda: self.deliver(name, sys.modules[name]) if GATE.session is self else None)

    @contextmanager
    def _stopping_the_run(self) -> Iterator[None]:
        try:
            yield
        except AutopatchError as error:
            self._stopped = True
            stop_run(str(error), 2 if isinstance(error, UsageError) else 1, self.finish)

    def _handle(self, watchers: Iterable[RuleState], loaded: str = "", running: dict[str, Any] | None = None) -> None:
        if not self.saw_a_module:
            self.saw_a_module = True
            process.claim()
        if "torch" in sys.modules and not any(map(self.is_loading, devices.PACKAGES)):
            self.device.get()  # a device that is not there is an error even if no rule needs it
        if device := self.device.if_certain():
            self.messages.announce(device)
        states = sorted(watchers, key=lambda state: state.order)
        while states := [state for state in states if state.begin()]:
            try:
                self._attempt(states, loaded, Resolver(self.is_loading, running))
            finally:
                states = [state for state in states if state.end()]

    def _attempt(self, states: Sequence[RuleState], loaded: str, resolver: Resolver) -> None:
        """Additions come first, so that they can be wrapped; ``after_import`` sees the module patched."""
        for state in states:
            if state.rule.action == "add":
                with self._outcome_of(state):
                    self._try_add(state, resolver)
        patches: dict[RuleState, Patch] = {}
        for state in states:
            if state.rule.action in ("wrap", "replace"):
                with self._outcome_of(state):
                    slot = self._locate(state.rule, resolver.slot)
                    patches[state] = Patch(state.rule, state.order, slot, self._code(state.rule), state.tally)
        if patches:
            self._install(patches)
        for state in states:
            if state.rule.action == "after_import":
                with self._outcome_of(state):
                    self._after_import(state, loaded, resolver)

    def _install(self, patches: dict[RuleState, Patch]) -> None:
        with rule_code.running([state.rule for state in patches]):
            changed = self.ledger.apply(list(patches.values()))
        for patch in sorted(changed, key=lambda patch: (patch.problem is None, patch.order)):
            state = self.states[patch.rule]
            with self._outcome_of(state):
                if patch.problem:
                    raise patch.problem
                if patch.overridden_by:
                    raise Skipped(f'overridden by "{patch.overridden_by.name}"')
                self._applied(state, patch.stale)

    def _try_add(self, state: RuleState, resolver: Resolver) -> None:
        rule = state.rule
        if len(rule.target.parts) == 1 and rule.target.key is None:  # a top-level module: see provide()
            if rule.target.path in sys.modules and sys.modules[rule.target.path] is not state.last:
                raise Skipped(f"{rule.target.text} exists already")
            return
        slot = self._locate(rule, lambda target: resolver.slot(target, must_exist=False))
        is_attribute = isinstance(slot, AttributeSlot)
        present = resolver.peek(slot.owner, slot.key) if is_attribute else slot.read()
        if rule.target.key is not None and rule.target.key not in slot.owner:
            present = ABSENT
        if state.status == "applied" and (present is not ABSENT or sys.modules.get(rule.target.path) is state.last):
            return
        parent = rule.target.path.rpartition(".")[0]
        if present is not ABSENT or (is_attribute and resolver.is_submodule(slot.owner, parent, slot.key)):
            raise Skipped(f"{rule.target.text} exists already")
        self._add(state, slot)

    def _add(self, state: RuleState, slot: Slot) -> None:
        state.last = self.ledger.add(state.rule, slot, self._code(state.rule), state.tally)
        self._applied(state)

    def _after_import(self, state: RuleState, loaded: str, resolver: Resolver) -> None:
        module = self._locate(state.rule, resolver.module)
        if module is not state.last or loaded == state.rule.target.path:
            function = self._code(state.rule)
            with rule_code.running([state.rule]), self.ledger.journal.watching(module):
                function(module)
            state.last = module
            state.tally.calls = (state.tally.calls or 0) + 1
            self._applied(state)

    def _locate(self, rule: Rule, resolve: Any) -> Any:
        """Finds the target. A false condition comes first: it is often why the target is absent."""
        try:
            found = resolve(rule.target)
        except Missing:
            self._check_conditions(rule)
            self._wait_for_packages(rule)
            raise
        self._check_conditions(rule)
        return found

    def _check_conditions(self, rule: Rule) -> None:
        if self.table.needs_device(rule) or (rule.built_in and rule.device is not None):
            for name in filter(self.is_loading, devices.PACKAGES):
                raise Wait(name)
            if reason := self.table.why_not_on(self.device.get(), rule):
                raise Skipped(reason)
        versions.check(rule.requires, self.is_loading)

    def _wait_for_packages(self, rule: Rule) -> None:
        """What a half-imported package lacks, it may still get."""
        for name in filter(self.is_loading, rule.target.possible_modules()):
            raise Wait(name) from None

    def _code(self, rule: Rule) -> Any:
        try:
            return rule_code.load(rule, self.is_loading)
        except (ImportError, AttributeError):
            self._wait_for_packages(rule)
            raise

    def _applied(self, state: RuleState, stale: Sequence[str] = ()) -> None:
        if not state.rule.built_in:  # it may be applied long before torch loads, if that ever does
            self.messages.announce(self.device.if_known() or "auto")
        was_applied = state.status == "applied"
        state.settle("applied", f"old references remain: {'; '.join(stale)}" if stale else "")
        if stale:
            self.messages.warn(f"{state.rule} is applied, but {state.reason}.")
        elif not was_applied:
            self.messages.detail(f"applied {state.rule.name} to {state.rule.target.text}")

    @contextmanager
    def _outcome_of(self, state: RuleState) -> Iterator[None]:
        rule = state.rule
        try:
            yield
        except Wait as wait:
            state.waits_for(wait.module)
            self._watch(wait.module, state)
            if self.is_loading(wait.module):
                self._deliver_when_done(wait.module)
        except (UsageError, StrictError):
            raise
        except Exception as error:
            problem: RuleProblem = failure(error)
            if isinstance(problem, Missing) and rule.optional:
                problem = Skipped(f"optional, and {problem}")
            elif isinstance(problem, Missing) and (version := versions.of_module(rule.target.parts)):
                problem = Missing(f"{problem} (Found {version}.)")
            state.settle(problem.status, str(problem))
            if isinstance(problem, Skipped):
                self.messages.detail(f"skipped {rule.name}: {problem}")
            elif rule.speed_only:
                self.messages.warn(cannot_apply(rule, problem))
            else:
                raise AutopatchError(cannot_apply(rule, problem)) from None


def _adds_module(rule: Rule) -> bool:
    is_module = not rule.code.attribute if isinstance(rule.code, Reference) else isinstance(rule.code, ModuleType)
    return rule.action == "add" and rule.target.key is None and (is_module or len(rule.target.parts) == 1)


class _AddedModuleLoader:
    def __init__(self, session: Session, state: RuleState) -> None:
        self._session, self._state = session, state

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._session.provide(self._state)
