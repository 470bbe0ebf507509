"""Turns the entries of a MindSpeed patch table into rules."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from autopatch.hardware import devices
from autopatch.runtime import api
from autopatch.table.rule_files import located
from autopatch.table.rules import TABLE_PACK, Action, Rule, Target

_SOURCE = "MindSpeedPatchesManager"
_additions: dict[str, Rule] = {}  # by target: entries share their dummy packages, and an addition is never taken back


class Entry:
    """Holds the patches that are registered for one target.

    ``orig_func``, ``patch_func``, ``wrappers`` and ``is_applied`` are public, through ``patches_info``.
    """

    def __init__(self, target: str, new: Any) -> None:
        with located("register_patch()"):
            if not isinstance(target, str) or Target.parse(target).path != target:
                raise ValueError(f"the target must be a dotted path, not {target!r}.")
        self._target = target
        self.create_dummy = False
        self.patch_func: Any = None
        self.wrappers: list[Any] = []
        self.rules: list[Rule] = []
        self._applied_as: tuple[int, ...] | None = None
        self._was_applied = False
        self.set_patch_func(_dummy_function(target) if new is None else new)

    @property
    def orig_func(self) -> Any:
        """Returns the unpatched target, importing its module. It is None before ``apply_patches``, and for a dummy."""
        if not self._was_applied or "." not in self._target:
            return None
        found, addition = api.original(self._path()), _additions.get(self._path())
        return None if addition and api.has_applied(addition) else found

    @property
    def is_applied(self) -> bool:
        return self._applied_as == self._contents() and all(map(api.is_registered, self.rules))

    def set_patch_func(self, new: Any, force_patch: bool = False) -> None:
        if str(getattr(new, "__name__", "")).endswith(("wrapper", "decorator")):
            self.wrappers += [new] * (new not in self.wrappers)
        elif self.patch_func is None or force_patch:
            self.patch_func = new
        else:
            # This keeps MindSpeed's wording, which patch tables and their tests match on.
            name = self._target.rpartition(".")[2]
            raise RuntimeError(f"the patch of {name} exist ! To replace {self._target} again, give force_patch=True.")

    def remove_wrappers(self, names: str | Iterable[str] | None = None) -> bool:
        unwanted = [names] if isinstance(names, str) else None if names is None else list(names)
        before = len(self.wrappers)
        self.wrappers[:] = [each for each in self.wrappers if unwanted is not None and each.__name__ not in unwanted]
        return len(self.wrappers) < before

    def clear(self) -> None:
        self.patch_func, self.rules, self._applied_as = None, [], None
        self.wrappers.clear()

    def new_rules(self) -> list[Rule]:
        """Builds this entry's rules. The ``add`` rules come first, and are skipped where their target exists."""
        path, parts = self._path(), self._path().split(".")
        self._applied_as, self._was_applied, self.rules = self._contents(), True, []
        if self.patch_func is None and not self.wrappers:
            return []
        packages = [".".join(parts[:end]) for end in range(1, max(2, len(parts)))] if self.create_dummy else []
        additions = [_addition(name, _dummy_package(name)) for name in packages]
        if len(parts) == 1:
            return additions
        if self.create_dummy:
            additions.append(_addition(path, _dummy_function(self._target)))
        elif self.patch_func is not None:
            warning_if_added = (
                f"{path} did not exist, and a patch table made it. If that is meant, give create_dummy=True."
            )
            additions.append(_addition(path, _dummy_function(self._target), warning_if_added))
        rule = partial(_rule, path, optional=self.create_dummy)  # a dummy package that is never imported is no mistake
        if self.patch_func is not None:
            self.rules.append(rule("replacement", "replace", self.patch_func, override=True))
        names = [wrapper.__name__ for wrapper in self.wrappers]
        for index, (name, wrapper) in enumerate(zip(names, self.wrappers, strict=True)):
            self.rules.append(rule(f"{name}-{index + 1}" if name in names[:index] else name, "wrap", wrapper))
        return additions + self.rules

    def _contents(self) -> tuple[int, ...]:
        return (self.create_dummy, *map(id, (self.patch_func, *self.wrappers)))

    def _path(self) -> str:
        """Returns the path to patch. Where ``torch`` only forwards to a MindSpore adapter, that is the adapter's."""
        package, dot, rest = self._target.partition(".")
        return f"{devices.adapter() or package}{dot}{rest}" if package == "torch" else self._target


def refresh_adapter() -> None:
    """Clears the attribute caches of MSAdapter's ``torch`` modules, which would keep returning old objects."""
    for name, module in list(sys.modules.items()) if devices.adapter() else ():
        if name.partition(".")[0] == "torch":
            getattr(getattr(type(module), "__getattr__", None), "cache_clear", lambda: None)()


def _rule(path: str, name: str, action: Action, code: Any, **fields: Any) -> Rule:
    full_name = ".".join([TABLE_PACK, *(re.sub(r"[^\w-]", "-", part) for part in (path, name))])
    return Rule(
        full_name, TABLE_PACK, Target.parse(path), action, code, _SOURCE, aliases="names", later_wins=True, **fields
    )


def _addition(path: str, code: Any, warning_if_added: str = "") -> Rule:
    return _additions.setdefault(path, _rule(path, "if-absent", "add", code, warning_if_added=warning_if_added))


def _dummy_function(target: str) -> Any:
    def dummy(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"function {target} no exist: a patch table put a dummy in its place.")  # MindSpeed's words

    return dummy


def _dummy_package(name: str) -> ModuleType:
    module = ModuleType(name)
    module.__spec__, module.__path__ = ModuleSpec(name, None, is_package=True), []
    return module
