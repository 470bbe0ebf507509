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
from autopatch.base.types import Device
from autopatch.doctor import late_lookups, patchers, signatures
from autopatch.doctor.findings import Finding, Fit, Level
from autopatch.engine import reliance, rule_code, stand_ins
from autopatch.engine.resolve import Resolver
from autopatch.engine.stack import as_problem
from autopatch.hardware import devices
from autopatch.rebind import descriptors
from autopatch.rebind.slots import Slot, namespace
from autopatch.runtime.current import Run
from autopatch.table.rules import Rule, Target

_Found = TypeVar("_Found")
_FORWARD_ALL = "Give its function *args and **kwargs, and pass them on."


class Unloadable(Exception):
    """Says that importing ``module`` raised ``error``."""

    def __init__(self, module: str, error: BaseException) -> None:
        self.module, self.error = module, error


class Examination:
    """Checks a rule's target, code, signature and ``relies_on`` against the installed libraries."""

    def __init__(self, run: Run, rule: Rule, load: Callable[[str], None]) -> None:
        self._table, self._session, self._rule, self._load = run.table, run.session, rule, load
        self._resolver = Resolver(lambda _: False)
        self.status: Fit = "fits"
        self.reason = ""
        self.findings: list[Finding] = []
        self.fingerprints: dict[str, str] = {}
        self.other_patchers: set[str] = set()
        self._why_off = ""

    def run(self, device: Device) -> None:
        rule, table = self._rule, self._table
        self._why_off = table.why_off(rule) or table.why_not_on(device, rule)
        try:
            if self._why_off.startswith("disabled"):
                raise Skipped(self._why_off)
            # Where "torch" is a MindSpore adapter, even looking up a name in it imports modules, and may raise.
            if devices.adapter() and (self._why_off or (rule.built_in and rule.target.parts[0] == "megatron")):
                raise Skipped(self._why_off or "torch is an adapter over MindSpore")
            self._require_package()
            if rule.finder:
                self._examine_stand_in()
            else:
                self._examine()
        except Skipped as reason:
            self.status, self.reason = "unexamined", str(reason)
        except Unloadable as crash:
            self.status, self.reason = "unexamined", f"{crash.module} does not import"
            is_expected = isinstance(crash.error, ImportError) and (rule.built_in or rule.optional)
            if not is_expected and crash.module not in (rule.target.parts[0], _package_of(rule)):
                self._report(
                    "fault", f"Its target's module, {crash.module}, does not import: {describe_error(crash.error)}"
                )
        except (Exception, SystemExit) as error:
            problem = as_problem(error)
            if isinstance(problem, Missing) and rule.optional:
                self.status, self.reason = "unexamined", f"optional, and {problem}"
            else:
                self._report("fault", versions.describe_problem(problem, rule.target.parts))
        if self.status == "fits" and self._why_off:
            self.status, self.reason = "off", self._why_off

    def _require_package(self) -> None:
        rule, top = self._rule, self._rule.target.parts[0]
        if rule.adds_module or GATE.find_unhooked(top, None):
            return
        providers = [other for other in self._session.states if other.adds_module and other.target.path == top]
        # A built-in rule on a package that has a stand-in is for the real package.
        if (providers or versions.is_imported(top)) and not (rule.built_in and any(each.finder for each in providers)):
            return
        if rule.built_in or rule.optional or rule.requires or rule.action == "add":
            raise Skipped(f"{top} is not installed")
        import pkgutil

        raise RuleProblem(f'There is no module "{top}".{nearest(top, (m.name for m in pkgutil.iter_modules()))}')

    def _examine_stand_in(self) -> None:
        """Imports a stand-in as a script would. Where the real package is used, its code is for nobody."""
        rule, name = self._rule, self._rule.target.path
        if self._why_off:
            return
        try:
            __import__(name)
        except Exception:
            if GATE.find_unhooked(name, None) is None:
                raise
        if not stand_ins.is_loaded(rule):
            raise Skipped(f"the installed {name} is used")

    def _examine(self) -> None:
        rule, session = self._rule, self._session
        try:
            if rule.action in ("wrap", "replace"):
                self._load(_package_of(rule))
            before = set(sys.modules)
            slot = self._locate()
        except (Missing, Unloadable):
            versions.check(rule.requires)  # an unmet version requirement often explains it
            raise
        versions.check(rule.requires)
        session.catch_up([rule])  # another rule's as_problem may have held it back
        state = session.states[rule]
        if state.status in ("missing", "failed"):
            raise RuleProblem(state.reason)
        if state.status == "skipped" and not self._why_off:
            raise Skipped(state.reason)
        code = rule_code.load(rule, lambda _: False)
        for problem in late_lookups.missing_for(rule, code):
            self._report("fault", problem.rstrip(".?") + ("?" if problem.endswith("?") else "."))
        if slot is not None and rule.action in ("wrap", "replace"):
            original = descriptors.inner(session.ledger.original_at(slot))
            self._compare_signatures(original, code)
            self.other_patchers = patchers.of_target(rule, original, descriptors.inner(slot.read()))
            self._warn_if_moved(slot.owner if slot.in_class else original, before)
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

    def _warn_if_moved(self, target: Any, loaded_before: set[str]) -> None:
        """Warns if the target has moved, and its old module is only a shim that the library may never import."""
        named = next(name for name in reversed(self._rule.target.possible_modules()) if name in sys.modules)
        home = getattr(target, "__module__", None) or named
        is_forwarded = "__getattr__" in namespace(sys.modules[named]) and named not in loaded_before
        if is_forwarded and home in loaded_before and not f"{home}.".startswith(f"{named}."):
            problem = f"Its target has moved to {home}. The rule applies only if something imports {named}."
            self._report("warning", problem, "" if self._rule.built_in else "Name the new place in the target.")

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
            self._report("fault" if any(level == "fault" for level, _ in found) else "warning", problem, _FORWARD_ALL)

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
            effect = " So the stock code runs instead." * self._table.skips_if_untested(self._rule)
            self._report("warning", found.problem + effect, found.advice)

    def _report(self, level: Level, problem: str, advice: str = "") -> None:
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


def describe_error(error: BaseException) -> str:
    """Returns an exception's type, message and place on one line."""
    return str(as_problem(error)).removeprefix("Its code raised ").partition("\n")[0]
