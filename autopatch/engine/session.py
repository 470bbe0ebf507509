"""Runs one activation of the engine: it hears of imports from the import hook, and tries the rules that await them."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from itertools import count
from types import CodeType, ModuleType
from typing import Any

from autopatch._gate import GATE
from autopatch.base.errors import AutopatchError
from autopatch.engine import rule_code, stand_ins
from autopatch.engine.attempt import Attempt
from autopatch.engine.hooks import Hooks
from autopatch.engine.host import Host
from autopatch.engine.ledger import Ledger
from autopatch.engine.state import RuleState
from autopatch.engine.watchlist import Watchlist
from autopatch.table.rules import Rule


class Session:
    """Applies rules to modules as they load. To patch a program with the engine alone:

    session = Session(Host())
    session.open(rules)
    session.catch_up(rules)
    """

    def __init__(self, host: Host) -> None:
        self.ledger = Ledger(host)
        self.states: dict[Rule, RuleState] = {}
        self.watchlist = Watchlist(self._receive)
        self._host = host
        self._hooks = Hooks(self._receive)
        self._numbers = count()

    def open(self, rules: Iterable[Rule]) -> None:
        """Starts to watch for the import of these rules' targets. It imports nothing."""
        GATE.watched.update(self._host.packages)
        self.watch(rules)
        GATE.listener = self
        GATE.open()

    def watch(self, rules: Iterable[Rule]) -> None:
        for rule in rules:
            state = self.states[rule] = RuleState(rule, (rule.traits.order, next(self._numbers)))
            if reason := self._host.why_off(rule):
                state.settle("skipped", reason)
            elif rule_code.mark_of(rule) in rule_code.RUNNING_IN_PARENT:
                state.settle("skipped", "this process was started by the rule's own code, while it loaded")
            else:
                for name in rule.target.possible_modules():
                    self.watchlist.add(name, state)

    def catch_up(self, rules: Iterable[Rule]) -> None:
        """Patches those of the rules' targets that have loaded already."""
        for name in filter(self.watchlist.is_loading, self._host.packages):
            self.watchlist.receive_when_done(name)
        if present := self.waiting_with_package_present(rules):
            self._try(present)

    def waiting_with_package_present(self, rules: Iterable[Rule]) -> list[RuleState]:
        states = (self.states[rule] for rule in rules if rule.target.parts[0] in sys.modules)
        return [state for state in states if state.status == "waiting"]

    def forget(self, rules: Collection[Rule]) -> None:
        """Removes rules and their patches. What an ``add`` or an ``after_import`` has done stays."""
        for rule in rules:
            self.watchlist.remove(self.states.pop(rule))
        self._attempt().retract(rules)

    def try_watchers(self, name: str, running: dict[str, Any] | None = None) -> None:
        """Tries the rules that watch a module. An error among them stops the run."""
        with self._stopping_the_run():
            self._try(self.watchlist.watchers_of(name), running)

    def before_load(self, name: str) -> None:
        """Is called by the import hook before a watched module's body runs."""
        self._hooks.register(name)

    def after_load(self, name: str, module: ModuleType) -> None:
        """Is called by the import hook after a watched module's body has run."""
        self._hooks.notify(name, module)

    def tolerates(self, name: str, module: ModuleType, error: Exception) -> bool:
        """Says whether an import goes on although the module's body has raised."""
        return self._host.tolerates(name, module, error)

    def code_for_main(self, name: str, loader: Any, code: CodeType) -> CodeType:
        """Returns the code of a module that ``python -m`` runs, with a call inserted that leads to ``patch_main``."""
        from autopatch.engine.main_module import with_hook

        depth, watchers = name.count(".") + 1, self.watchlist.watchers_of(name)
        wanted = {part for state in watchers for part in state.rule.target.parts[depth : depth + 1]}
        source = loader.get_source(name) if watchers else None
        return code if source is None else with_hook(name, source, code.co_filename, wanted)

    def patch_main(self, name: str, module: Any) -> None:
        self.try_watchers(name, {name: module})

    def spec_of_added(self, name: str) -> ModuleSpec | None:
        """Returns a spec for a module that is not installed, if an ``add`` rule provides it."""
        for state in self._providers(name):
            if state.rule.finder is None:
                return ModuleSpec(name, _AddedModuleLoader(self, state))  # type: ignore[arg-type]
        return None

    def spec_to_load(self, name: str, installed: ModuleSpec | None) -> ModuleSpec | None:
        """Returns the spec of the installed package, or of its stand-in. A user's own ``add`` rule comes first."""
        states = self._providers(name)
        if not states or any(state.rule.finder is None for state in states):
            return installed
        rule, applies = states[0].rule, partial(self._attempt().is_on, states[0])
        with self._stopping_the_run():
            return stand_ins.finder_of(rule).choose(installed, stand_ins.spec_of(rule), applies)

    def _providers(self, name: str) -> list[RuleState]:
        """Returns the rules that would add the module of this name."""
        return [
            state
            for state in self.watchlist.watchers_of(name)
            if state.rule.adds_module and state.rule.target.path == name
            if state.status != "skipped" and not self._host.why_off_so_far(state.rule)
        ]

    def provide(self, state: RuleState) -> None:
        """Puts the module of an ``add`` rule into ``sys.modules``, as it is being imported."""
        name = state.rule.target.path
        del sys.modules[name]  # the empty module that the import system made
        with self._stopping_the_run():
            self._attempt().add_module(state)
        if name not in sys.modules:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        self._receive(name)

    def finish(self) -> None:
        self._host.finish()

    def _receive(self, name: str) -> None:
        # A hook may outlive its session, and a module may have taken itself out of sys.modules.
        if GATE.listener is self and sys.modules.get(name) is not None:
            with self.watchlist.patching(name):
                self.try_watchers(name)

    @contextmanager
    def _stopping_the_run(self) -> Iterator[None]:
        try:
            yield
        except AutopatchError as error:
            self._host.stop(error)

    def _attempt(self, running: dict[str, Any] | None = None) -> Attempt:
        return Attempt(self._host, self.ledger, self.watchlist, self.states, running)

    def _try(self, watchers: Iterable[RuleState], running: dict[str, Any] | None = None) -> None:
        self._host.before_rules()
        states = sorted(watchers, key=lambda state: state.order)
        while states := [state for state in states if state.begin()]:
            try:
                self._attempt(running).run(states)
            finally:
                states = [state for state in states if state.end()]


class _AddedModuleLoader:
    def __init__(self, session: Session, state: RuleState) -> None:
        self._session, self._state = session, state

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._session.provide(self._state)
