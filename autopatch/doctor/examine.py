"""Examines one rule, in a process where the libraries may be imported."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from autopatch._gate import GATE
from autopatch.base import versions
from autopatch.base.errors import Missing, RuleProblem, Skipped, Wait, nearest
from autopatch.doctor import helpers, patchers, signatures
from autopatch.doctor.findings import Finding, Level
from autopatch.engine import reliance, rule_code
from autopatch.engine.resolve import Resolver
from autopatch.engine.stack import failure
from autopatch.hardware import devices
from autopatch.rebind import descriptors
from autopatch.rebind.slots import Slot, namespace
from autopatch.runtime.current import Run
from autopatch.table.rules import Rule, Target

_Found = TypeVar("_Found")
_FORWARD_ALL = "Give its function *args and **kwargs, and pass them on."


class Unloadable(Exception):
    def __init__(self, module: str, error: BaseException) -> None:
        self.module, self.error = module, error


class Examination:
    """``status`` becomes "fits", "off" (it would fit), "misfit", or "unexamined"."""

    def __init__(self, run: Run, rule: Rule, load: Callable[[str], None]) -> None:
        self._table, self._session, self._rule, self._load = run.table, run.session, rule, load
        self._resolver = Resolver(lambda _: False)
        self.status, self.reason = "fits", ""
        self.findings: list[Finding] = []
        self.fingerprints: dict[str, str] = {}
        self.strangers: set[str] = set()
        self._why_off = ""

    def run(self, device: str) -> None:
        rule, table = self._rule, self._table
        self._why_off = table.why_off(rule) or table.why_not_on(device, rule)
        try:
            if self._why_off.startswith("disabled"):
                raise Skipped(self._why_off)
            # Under an adapter, merely to look for a name in "torch" imports things, and may raise.
            if devices.adapter() and (self._why_off or (rule.built_in and rule.target.parts[0] == "megatron")):
                raise Skipped(self._why_off or "torch is an adapter over MindSpore")
            self._require_package()
            self._examine()
        except Skipped as reason:
            self.status, self.reason = "unexamined", str(reason)
        except Unloadable as crash:
            self.status, self.reason = "unexamined", f"{crash.module} does not import"
            is_expected = isinstance(crash.error, ImportError) and (rule.built_in or rule.optional)
            if not is_expected and crash.module not in (rule.target.parts[0], _package_of(rule)):
                self._find("fault", f"Its target's module, {crash.module}, does not import: {described(crash.error)}")
        except (Exception, SystemExit) as error:
            problem = failure(error)
            if isinstance(problem, Missing) and rule.optional:
                self.status, self.reason = "unexamined", f"optional, and {problem}"
            else:
                self._find("fault", versions.explained(problem, rule.target.parts))
        if self.status == "fits" and self._why_off:
            self.status, self.reason = "off", self._why_off

    def _require_package(self) -> None:
        rule, top = self._rule, self._rule.target.parts[0]
        if rule.adds_module or GATE.find_unhooked(top, None) or versions.is_imported(top):
            return
        if any(other.adds_module and other.target.path == top for other in self._session.states):
            return
        if rule.built_in or rule.optional or rule.requires or rule.action == "add":
            raise Skipped(f"{top} is not installed")
        import pkgutil

        raise RuleProblem(f'There is no module "{top}".{nearest(top, (m.name for m in pkgutil.iter_modules()))}')

    def _examine(self) -> None:
        rule, session = self._rule, self._session
        try:
            if rule.action in ("wrap", "replace"):
                self._load(_package_of(rule))
            before = set(sys.modules)
            slot = self._locate()
        except (Missing, Unloadable):
            versions.check(rule.requires)  # a false condition is often why
            raise
        versions.check(rule.requires)
        session.catch_up([rule])  # another rule's failure may have held it back
        state = session.states[rule]
        if state.status in ("missing", "failed"):
            raise RuleProblem(state.reason)
        if state.status == "skipped" and not self._why_off:
            raise Skipped(state.reason)
        code = rule_code.load(rule, lambda _: False)
        for problem in helpers.missing_for(rule, code):
            self._find("fault", problem.rstrip(".?") + ("?" if problem.endswith("?") else "."))
        if slot is not None and rule.action in ("wrap", "replace"):
            original = descriptors.inner(session.ledger.original_at(slot))
            self._compare_signatures(original, code)
            self.strangers = patchers.strangers(rule, original, descriptors.inner(slot.read()))
            self._find_move(slot.owner if slot.in_class else original, before)
        for text in rule.relies_on:
            self._compare_source(text)

    def _locate(self) -> Slot | None:
        rule, target = self._rule, self._rule.target
        if rule.action == "after_import":
            self._importing(lambda: self._resolver.module(target))
        elif len(target.parts) > 1 or target.key is not None:
            return self._importing(lambda: self._resolver.slot(target, must_exist=rule.action != "add"))
        return None

    def _importing(self, resolve: Callable[[], _Found]) -> _Found:
        tried = set()
        while True:
            try:
                return resolve()
            except Wait as wait:
                if wait.module in tried:
                    raise Missing(f"{wait.module} does not stay imported.") from None
                tried.add(wait.module)
                self._load(wait.module)

    def _find_move(self, target: Any, loaded_before: set[str]) -> None:
        """A library may keep an old module for its users, and no longer import it. The rule would wait for ever."""
        named = next(name for name in reversed(self._rule.target.possible_modules()) if name in sys.modules)
        home = getattr(target, "__module__", None) or named
        is_forwarded = "__getattr__" in namespace(sys.modules[named]) and named not in loaded_before
        if is_forwarded and home in loaded_before and not f"{home}.".startswith(f"{named}."):
            problem = f"Its target has moved to {home}. The rule applies only if something imports {named}."
            self._find("warning", problem, "" if self._rule.built_in else "Name the new place in the target.")

    def _compare_signatures(self, original: Any, code: Any) -> None:
        patched = self._session.ledger.function_of(self._rule)
        if patched is None:
            with suppress(Exception):  # it is off, and its code may count on the device that it is for
                patched = code(original) if self._rule.action == "wrap" else code
        patched = descriptors.inner(patched)
        if not (callable(original) and callable(patched)) or patched is original:
            return
        if found := signatures.misfits(original, patched):
            takes = ", ".join(str(item.replace(annotation=item.empty)) for item in _parameters(original))
            problem = f"Its function {', and '.join(text for _, text in found)}. The target takes ({takes})."
            self._find("fault" if any(level == "fault" for level, _ in found) else "warning", problem, _FORWARD_ALL)

    def _compare_source(self, text: str) -> None:
        def locate(target: Target) -> Slot:
            try:
                return self._importing(lambda: self._resolver.slot(target))
            except Unloadable as crash:
                raise Missing(f"{crash.module} does not import.") from None

        found = reliance.compare(self._rule, text, locate, self._session.ledger)
        if found.fingerprint:
            self.fingerprints[text] = found.fingerprint
        if found.problem:
            effect = " So the stock code runs instead." * self._table.steps_aside(self._rule)
            self._find("warning", found.problem + effect, found.advice)

    def _find(self, level: Level, problem: str, advice: str = "") -> None:
        rule = self._rule
        if level == "fault":
            self.status, self.reason = "misfit", problem
        if rule.built_in and (not advice or advice == _FORWARD_ALL):
            advice = "Install a tested version of the library, or upgrade autopatch."
        advice = advice or f"Fix the rule, in {rule.source}."
        if self._why_off:
            level, problem = "note", f"{problem} The rule is off now: {self._why_off}."
        elif level == "fault":
            advice += f" To run without it: --disable {rule.name}"
        self.findings.append(Finding(level, rule.name, problem, advice))


def _package_of(rule: Rule) -> str:
    return "megatron.core" if rule.target.parts[:2] == ("megatron", "core") else rule.target.parts[0]


def _parameters(function: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def described(error: BaseException) -> str:
    return str(failure(error)).removeprefix("Its code raised ").partition("\n")[0]
