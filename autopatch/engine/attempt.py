"""Decides what each rule does with the modules that have loaded so far: apply, wait, skip or fail."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from autopatch.base import versions
from autopatch.base.errors import (
    Missing,
    RuleProblem,
    Skipped,
    StrictError,
    UsageError,
    Wait,
    nearest,
)
from autopatch.engine import reliance, rule_code, stand_ins
from autopatch.engine.host import Host
from autopatch.engine.ledger import Ledger
from autopatch.engine.resolve import Resolver
from autopatch.engine.stack import Patch, as_problem
from autopatch.engine.state import RuleState
from autopatch.engine.watchlist import Watchlist
from autopatch.rebind.slots import ABSENT, AttributeSlot, Slot, namespace
from autopatch.table.rules import Rule


class Attempt:
    """Makes one pass over some rules, and records the outcome of each in its ``RuleState``."""

    def __init__(
        self,
        host: Host,
        ledger: Ledger,
        watchlist: Watchlist,
        states: Mapping[Rule, RuleState],
        running: Mapping[str, Any] | None,
    ) -> None:
        self._host, self._ledger, self._watchlist, self._states = host, ledger, watchlist, states
        self._resolver = Resolver(watchlist.is_loading, running)

    def run(self, states: Sequence[RuleState]) -> None:
        """Tries the rules: ``add`` first, so that its result can be wrapped, and ``after_import`` last."""
        for state in states:
            if state.rule.action == "add":
                with self._outcome_of(state):
                    self._try_add(state)
        patches: dict[RuleState, Patch] = {}
        for state in states:
            if state.rule.action in ("wrap", "replace"):
                with self._outcome_of(state):
                    slot = self._locate(state, self._resolver.slot)
                    patches[state] = Patch(state.rule, state.order, slot, self._code(state.rule), state.tally)
        if patches:
            self._install(patches)
        for state in states:
            if state.rule.action == "after_import":
                with self._outcome_of(state):
                    self._after_import(state)

    def add_module(self, state: RuleState) -> None:
        with self._outcome_of(state):
            self._check_conditions(state.rule)
            self._add(state, Slot(sys.modules, state.rule.target.path))

    def is_on(self, state: RuleState) -> bool:
        """Says whether a rule's conditions are known to hold. If they never will, it is marked as skipped."""
        with self._outcome_of(state):
            self._check_conditions(state.rule)
            return True
        return False

    def retract(self, rules: Collection[Rule]) -> None:
        """Removes the patches of these rules, and updates the status of the other rules on the same targets."""
        self._settle(self._ledger.retract(rules))

    def _install(self, patches: dict[RuleState, Patch]) -> None:
        with rule_code.running([state.rule for state in patches]):
            changed = self._ledger.apply(list(patches.values()), self._settle)
        self._settle(changed)

    def _settle(self, changed: Sequence[Patch]) -> None:
        for patch in sorted(changed, key=lambda patch: (patch.problem is None, patch.order)):
            state = self._states[patch.rule]
            with self._outcome_of(state):
                if patch.problem:
                    raise patch.problem
                if patch.overridden_by:
                    raise Skipped(f'overridden by "{patch.overridden_by.name}"')
                self._applied(state, patch.stale)

    def _try_add(self, state: RuleState) -> None:
        rule = state.rule
        # A top-level module is added only when it is imported.
        if len(rule.target.parts) == 1 and rule.target.key is None:
            if rule.finder and stand_ins.is_loaded(rule):
                stand_ins.finder_of(rule).loaded(rule.target.path, rule.name)
                state.tally.calls = None
                self._applied(state)
            elif rule.target.path in sys.modules and sys.modules[rule.target.path] is not state.added:
                raise Skipped(f"{rule.target.text} exists already")
            return
        slot = self._locate(state, lambda target: self._resolver.slot(target, must_exist=False))
        is_attribute = isinstance(slot, AttributeSlot)
        present = self._resolver.peek(slot.owner, slot.key) if is_attribute else slot.read()
        if state.status == "applied" and (present is not ABSENT or sys.modules.get(rule.target.path) is state.added):
            return
        if present is not ABSENT or (is_attribute and self._resolver.is_submodule(slot.owner, slot.key)):
            raise Skipped(f"{rule.target.text} exists already")
        if rule.warning_if_added:
            hint = nearest(slot.key, namespace(slot.owner))
            self._host.warn(rule.warning_if_added + (hint if "Did you mean" in hint else ""))
        self._add(state, slot)

    def _add(self, state: RuleState, slot: Slot) -> None:
        state.added = self._ledger.add(state.rule, slot, self._code(state.rule), state.tally)
        self._applied(state)

    def _after_import(self, state: RuleState) -> None:
        module = self._locate(state, self._resolver.module)
        function, claim = self._code(state.rule), object()
        load = (id(module), self._watchlist.loads[state.rule.target.path])
        if state.loads_seen.setdefault(load, claim) is claim:
            with rule_code.running([state.rule]), self._ledger.journal.watching(module):
                function(module)
            state.tally.calls = (state.tally.calls or 0) + 1
            self._applied(state)

    def _locate(self, state: RuleState, resolve: Any) -> Any:
        """Finds a rule's target. An unmet condition is reported before a missing target, which it often explains."""
        rule = state.rule
        self._host.before_lookup(rule)
        try:
            found = resolve(rule.target)
        except Missing:
            self._check_conditions(rule)
            self._wait_for_packages(rule)
            raise
        self._check_conditions(rule)
        self._check_reliance(state)
        return found

    def _check_reliance(self, state: RuleState) -> None:
        """Warns about or skips a rule whose ``relies_on`` code has changed. An unloaded module is checked on load."""
        rule = state.rule
        for text in rule.relies_on if self._host.checks_reliance else ():
            try:
                found = state.reliance.get(text) or reliance.compare(rule, text, self._resolver.slot, self._ledger)
            except Wait as wait:
                self._watchlist.wait_for(wait.module, state)
                continue
            state.reliance[text] = found
            if found.problem and not self._host.skips_if_untested(rule):
                self._host.warn(f"{rule} may give wrong results.\n  {found.problem}\n  {found.advice}")
            elif found.problem:
                if state.status == "applied":
                    self.retract([rule])
                advice = f"The stock code runs instead. To try the rule: --enable {rule.name} --check"
                self._host.warn(f"{rule} is off.\n  {found.problem}\n  {advice}")
                raise Skipped(found.problem)

    def _check_conditions(self, rule: Rule) -> None:
        self._host.check_conditions(rule)
        versions.check(rule.requires, self._watchlist.is_loading)

    def _wait_for_packages(self, rule: Rule) -> None:
        """Raises ``Wait`` if a package on the target's path is still importing, and so may yet define the name."""
        for name in filter(self._watchlist.is_loading, rule.target.possible_modules()):
            raise Wait(name) from None

    def _code(self, rule: Rule) -> Any:
        try:
            return rule_code.load(rule, self._watchlist.cannot_finish_now)
        except (ImportError, AttributeError):
            self._wait_for_packages(rule)
            raise

    def _applied(self, state: RuleState, stale: Sequence[str] = ()) -> None:
        self._host.applied(state.rule)
        was_applied = state.status == "applied"
        state.settle("applied", f"old references remain: {'; '.join(stale)}" if stale else "")
        if stale:
            self._host.warn(f"{state.rule} is applied, but {state.reason}.")
        elif not was_applied:
            self._host.detail(f"applied {state.rule.name} to {state.rule.target.text}")

    @contextmanager
    def _outcome_of(self, state: RuleState) -> Iterator[None]:
        rule = state.rule
        try:
            yield
        except Wait as wait:
            self._watchlist.wait_for(wait.module, state)
        except (UsageError, StrictError):
            raise
        except Exception as error:
            problem: RuleProblem = as_problem(error)
            if isinstance(problem, Missing) and rule.optional:
                problem = Skipped(f"optional, and {problem}")
            elif isinstance(problem, Missing):
                problem = Missing(versions.describe_problem(problem, rule.target.parts))
            state.settle(problem.status, str(problem))
            if isinstance(problem, Skipped):
                self._host.detail(f"skipped {rule.name}: {problem}")
            else:
                self._host.failed(rule, problem)
