"""Finds the imports and library attributes that a rule's code would fail on only when it is called.

It reads the source of the rule's function, and of each function and class in the same package that this can reach.
"""

from __future__ import annotations

import ast
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any

from autopatch._gate import BUILT_IN_PACKAGES
from autopatch.base import layout
from autopatch.base.errors import nearest
from autopatch.rebind.slots import namespace
from autopatch.table.rules import Rule

_NOT_FOLLOWED = (
    "autopatch.engine",
    "autopatch.rebind",
    "autopatch.runtime.api",
    "autopatch.table",
)  # they use no library
_Place = tuple[str, str]  # a module, and a name that it defines


def missing_for(rule: Rule, code: Any) -> list[str]:
    """Returns a message for each import or library attribute that a rule's ``code`` uses and that would fail."""
    if not (start := _place_of(code)):
        return []
    home, library = start[0].partition(".")[0], rule.target.parts[0]
    seen, waiting, problems = {start}, [start], []
    while waiting:
        scan = _scan(waiting.pop(), home, library)
        problems += scan.problems
        waiting += scan.reached - seen
        seen |= scan.reached
    return sorted(set(problems))


def _place_of(value: Any) -> _Place | None:
    if inspect.isfunction(value) or issubclass(type(value), type):
        return value.__module__, value.__qualname__.partition(".")[0]
    return None


@cache
def _definitions(module: str) -> dict[str, ast.AST]:
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (OSError, TypeError, KeyError):
        return {}
    return {node.name: node for node in tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}


@cache
def _scan(place: _Place, home: str, library: str) -> _Scan:
    return _Scan(place, home, library)


class _Scan:
    """Scans one top-level definition for ``problems``, and notes in ``reached`` the other definitions that it uses."""

    def __init__(self, place: _Place, home: str, library: str) -> None:
        self.problems: list[str] = []
        self.reached: set[_Place] = set()
        self._home, self._library = home, library
        if (definition := _definitions(place[0]).get(place[1])) is None:
            return
        self._module = sys.modules[place[0]]
        nodes = list(ast.walk(definition))
        # A name that is also written as a string is most likely given to hasattr or getattr.
        self._asked_about = {node.value for node in nodes if isinstance(node, ast.Constant)}
        shadowed = {node.arg for node in nodes if isinstance(node, ast.arg)}
        shadowed |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        shadowed |= {node.name for node in nodes[1:] if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
        self._names = {name: value for name, value in vars(self._module).items() if name not in shadowed}
        for node, is_conditional in _unguarded(definition, False):
            self._visit(node, is_conditional)

    def _visit(self, node: ast.AST, is_conditional: bool) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                if module := self._imported(alias.name, node, is_conditional):
                    top = alias.name.partition(".")[0]
                    self._names[alias.asname or top] = module if alias.asname else sys.modules[top]
        elif isinstance(node, ast.ImportFrom):
            if module := self._imported("." * node.level + (node.module or ""), node, is_conditional):
                for alias in node.names:
                    self._names[alias.asname or alias.name] = self._member(module, alias.name, node, may_import=True)
        elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
            place = _place_of(self._value_of(node))
            if place and place[0].partition(".")[0] == self._home and not place[0].startswith(_NOT_FOLLOWED):
                self.reached.add(place)

    def _value_of(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        owner = self._value_of(node.value) if isinstance(node, ast.Attribute) else None
        if isinstance(node, ast.Attribute) and issubclass(type(owner), ModuleType):
            return self._member(owner, node.attr, node, may_import=False)
        return None

    def _imported(self, name: str, node: ast.stmt, is_conditional: bool) -> ModuleType | None:
        package = name.partition(".")[0]
        is_absent = sys.modules.get(package) is None or (package == "torch_npu" and layout.is_ours(package))
        is_other = package not in ("", self._library, self._home) and is_absent
        if is_other and (is_conditional or self._home == "autopatch"):  # it may be for another device
            return None
        try:
            return importlib.import_module(name, self._module.__package__)
        except Exception as error:
            self.problems.append(f"{self._where(node)} imports {name}, which raises {type(error).__name__}: {error}")
            return None

    def _member(self, module: Any, name: str, node: ast.stmt | ast.expr, may_import: bool) -> Any:
        package = module.__name__.partition(".")[0]
        if not may_import and package not in (self._library, self._home, *BUILT_IN_PACKAGES):
            return None
        try:
            if hasattr(module, name):
                return getattr(module, name)
            if "__path__" in namespace(module) and importlib.util.find_spec(f"{module.__name__}.{name}"):
                return importlib.import_module(f"{module.__name__}.{name}") if may_import else None
        except Exception as error:
            # One of our modules for a library that is not installed is for another back end.
            if not (package == "autopatch" and isinstance(error, ModuleNotFoundError) and "." not in str(error.name)):
                self.problems.append(f"{self._where(node)} uses {module.__name__}.{name}, which raises {error!r}")
            return None
        if name not in self._asked_about and (module.__name__, name) != ("torch", "npu"):
            hint = nearest(name, dir(module))
            hint = hint if "Did you mean" in hint else ""
            self.problems.append(f"{self._where(node)} uses {module.__name__}.{name}, which does not exist.{hint}")
        return None

    def _where(self, node: ast.stmt | ast.expr) -> str:
        return f"Line {node.lineno} of {self._module.__file__}"


def _unguarded(node: ast.AST, is_conditional: bool) -> Iterator[tuple[ast.AST, bool]]:
    """Yields each node in source order, and whether it is under an ``if``. Skips annotations and guarded blocks."""
    yield node, is_conditional
    is_covered = bool(getattr(node, "handlers", None)) or (
        isinstance(node, ast.With) and any("suppress(" in ast.unparse(item) for item in node.items)
    )
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns", "handlers") and not (is_covered and field == "body"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _unguarded(child, is_conditional or isinstance(node, ast.If))
