"""Asks the installed libraries, the stand-ins and the rule table what a script would get for a name."""

from __future__ import annotations

import dis
import importlib
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from autopatch._gate import GATE
from autopatch.base import layout
from autopatch.base.errors import AutopatchError
from autopatch.base.types import Device, Function
from autopatch.doctor.porting import catalogue
from autopatch.doctor.porting.project import find_in
from autopatch.engine import stand_ins
from autopatch.runtime.current import Run
from autopatch.table.rules import Rule

# A stand-in reads its importer's source to see whether that has a fallback, so each question is put from one of these.
_SCRIPTS = {
    False: "answer = function(*arguments)\n",
    True: "try:\n    answer = function(*arguments)\nexcept ImportError as caught:\n    error = caught\n",
}
_FOR_ASCEND = ("torch_npu", "mindspeed")  # where no stand-in serves them, they are libraries like any other


class Answer(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class Libraries:
    def __init__(self, run: Run, device: Device, step: Callable[[str], AbstractContextManager[None]]) -> None:
        """``step`` surrounds all that may crash the process, and raises if the same step has crashed an earlier one."""
        self._run, self._step, self.device = run, step, device
        # The user may ask about a device that this machine lacks. The libraries then run on the CPU.
        self.is_preview = device != run.device.get()
        table = run.table
        self._rules = [rule for rule in table.rules.values() if not self.why_off(rule)]
        self._stand_ins = {rule.target.path: rule for rule in table.rules.values() if rule.finder}
        for name in _FOR_ASCEND:
            if self.is_installed(name) or self.why_off(self._stand_ins[name]):
                del self._stand_ins[name]
        # Where two rules have one target, the user's comes last, and wins.
        self._by_target = {rule.target.path: rule for rule in self._rules if rule.action != "after_import"}
        self._answers: dict[tuple[str, str, bool], Answer] = {}
        patched = {rule.target.parts[0] for rule in table.rules.values() if rule.built_in}
        self.patched = {"autopatch", *patched} - set(self._stand_ins)

    def why_off(self, rule: Rule) -> str:
        return self._run.table.why_off(rule) or self._run.table.why_not_on(self.device, rule)

    def rule_named(self, name: str) -> Rule | None:
        """Returns the rule of this name if it is on."""
        return next((rule for rule in self._rules if rule.name == name), None)

    def rule_on(self, name: str) -> Rule | None:
        """Returns the rule that is on and has exactly this target."""
        return self._by_target.get(name)

    def own_rule_for(self, name: str) -> Rule | None:
        """Returns the user's rule that adds or replaces a name, or what holds the name."""
        rules = filter(None, map(self._by_target.get, catalogue.prefixes(name)))
        return next((rule for rule in rules if not rule.built_in and rule.action in ("add", "replace")), None)

    def stand_in_rule(self, name: str) -> Rule | None:
        """Returns the rule that has a stand-in for a name's package, even if it is off."""
        return self._stand_ins.get(name.partition(".")[0])

    def has_loaded_stand_in(self, name: str) -> bool:
        rule = self.stand_in_rule(name)
        return rule is not None and stand_ins.is_loaded(rule)

    def cuda_package_of(self, name: str) -> str:
        """Returns the CUDA-only package that a dotted name is in, or ""."""
        return next(
            (top for top in catalogue.prefixes(name) if top in self._stand_ins or top in catalogue.PACKAGES), ""
        )

    def is_installed(self, name: str) -> bool:
        """Says whether a module is on disk, without importing it."""
        top, *parts = name.split(".")
        spec = GATE.find_unhooked(top, None)
        for part in parts:
            spec = spec and find_in(part, spec.submodule_search_locations or [])
        return spec is not None

    def has_port(self, package: str) -> bool:
        """Says whether a CUDA-only package works here as it is installed."""
        port = catalogue.ASCEND_PORTS.get(package)
        return self.device == "cuda" or (self.device == "npu" and port is not None and self.is_installed(port))

    def load(self, module: str, name: str = "", *, is_guarded: bool = False) -> Answer:
        """Does ``import module``, or ``from module import name``."""
        key = module, name, is_guarded
        if key not in self._answers:
            self._answers[key] = self._load(module, name, is_guarded)
        return self._answers[key]

    def _load(self, module: str, name: str, is_guarded: bool) -> Answer:
        rule, top = self.stand_in_rule(module), module.partition(".")[0]
        if self.is_preview and rule and self.why_off(rule) and not self.is_installed(top):
            return Answer(error=ModuleNotFoundError(f"No module named {top!r}", name=top))
        return self.ask(f"{module}.{name}".rstrip("."), _import, module, name, is_guarded=is_guarded)

    def ask(self, step: str, function: Function, *arguments: Any, is_guarded: bool = False) -> Answer:
        """Calls a function as the script would."""
        file = f"<a script {'with' if is_guarded else 'without'} a fallback>"
        linecache.cache[file] = (0, None, _SCRIPTS[is_guarded].splitlines(keepends=True), file)
        names: dict[str, Any] = {"__name__": "__main__", "function": function, "arguments": arguments}
        try:
            with self._step(step):
                exec(compile(_SCRIPTS[is_guarded], file, "exec"), names)
        except (Exception, SystemExit) as error:
            return Answer(error=error)
        return Answer(names.get("answer"), names.get("error"))

    def refusal_of(self, name: str, value: object) -> str:
        """Returns autopatch's error if every call of ``value``, which has this dotted name, is one, or else ""."""
        if self.is_preview and not self.has_loaded_stand_in(name):
            return ""
        for function in self._code_behind(name, value):
            if isinstance(function, FunctionType) and _only_raises(function):
                with suppress(Exception):
                    try:
                        function()
                    except AutopatchError as error:
                        return str(error).removeprefix("autopatch: ")
        return ""

    def _code_behind(self, name: str, value: object) -> Iterator[object]:
        rule = self.rule_on(name)
        for item in (value, rule and self._run.session.ledger.function_of(rule)):
            yield item.__new__ if issubclass(type(item), type) else item


def _import(module: str, name: str) -> Any:
    found = importlib.import_module(module)
    if not name:
        return found
    __import__(module, fromlist=[name])
    try:
        return getattr(found, name)
    except AttributeError:
        if (submodule := sys.modules.get(f"{module}.{name}")) is not None:
            return submodule
        raise ImportError(f"cannot import name {name!r} from {module!r}", name=module) from None


def is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _only_raises(function: FunctionType) -> bool:
    code = function.__code__
    returns = (instruction.opname.startswith("RETURN") for instruction in dis.get_instructions(code))
    return code.co_filename.startswith(layout.PACKAGE) and not any(returns)
