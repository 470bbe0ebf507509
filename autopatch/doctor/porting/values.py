"""Defines what the walk knows of the project's names and of the place where it stands, and computes with constants."""

from __future__ import annotations

import ast
import operator
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from autopatch.doctor.porting.entries import CERTAIN, WHENS, When


class _Unknown:
    """Is the type of every value that only a run could tell."""


UNKNOWN: Any = _Unknown()


@dataclass(frozen=True)
class Library:
    """Is a module, or a name in one, that is not the project's."""

    name: str
    # "absent" is left by an import that failed and was caught. An "unchecked" name was not looked up, or was reported.
    state: Literal["there", "absent", "unchecked"] = "unchecked"
    value: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Kernel:
    name: str  # with its module
    language: str


@dataclass(frozen=True)
class Pattern:
    """Is a string of which only parts are known, such as ``f"models.{name}"``."""

    glob: str


class Scope:
    """Holds the names of a module, a function or a class, or those that one branch of an ``if`` has bound."""

    def __init__(self, parent: Scope | None = None) -> None:
        self.parent = parent
        self.names: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        if name in self.names:
            return self.names[name]
        return UNKNOWN if self.parent is None else self.parent.get(name)


@dataclass(eq=False)
class Module:
    """Is a module of the project. One without a tree is a namespace package, compiled, or cannot be parsed."""

    name: str
    file: str
    folders: list[str] | None  # where its submodules are, if it is a package
    tree: ast.Module | None = None
    syntax_error: SyntaxError | None = None
    scope: Scope = field(default_factory=Scope)
    is_open: bool = False  # it may have names that its source does not show
    changing: set[str] = field(default_factory=set)  # names that a function assigns through "global"
    bound: set[str] = field(default_factory=set)  # every name that it binds, in any scope
    is_loading: bool = False
    walks: dict[tuple[When, Guard], bool] = field(default_factory=dict)  # whether each ended in a caught error

    def is_abandoned(self) -> bool:
        """Says whether every import of it fails, and the program goes on without it."""
        return all(has_failed for (when, _), has_failed in self.walks.items() if when != "never")


Guard = Literal["", "import errors", "all errors"]


@dataclass(frozen=True)
class Place:
    """Says where the walk stands, and how sure it is that a run gets there."""

    module: Module
    scope: Scope
    when: When = "import"
    guard: Guard = ""  # what a surrounding ``try`` survives, here or in an importer
    owner: str = ""  # the function or class, without its module
    is_in_try: bool = False  # some handler surrounds it, whatever that catches

    def at_best(self, when: When) -> Place:
        return replace(self, when=max(self.when, when, key=WHENS.index))

    def branch(self, when: When) -> Place:
        """Returns the place of code that may not run, whose assignments must be kept apart."""
        return replace(self.at_best(when), scope=Scope(self.scope))

    def survives(self, is_import_error: bool) -> bool:
        return self.when != "never" and (self.guard == "all errors" or (is_import_error and bool(self.guard)))

    @property
    def is_certain(self) -> bool:
        return self.when in CERTAIN


@dataclass(frozen=True)
class Definition:
    """Is a function of the project."""

    node: ast.FunctionDef | ast.AsyncFunctionDef
    place: Place  # of its body, with the scope that surrounds it


class Caught(Exception):
    """Unwinds the walk from an error that a ``try`` of the project catches."""


def is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return value is None or type(value) in (str, int, bool, float) or issubclass(type(value), Path)


def truth(value: object) -> bool | None:
    """Returns whether a value is true, or None if that is not known."""
    if isinstance(value, Library):
        if value.state == "there" and not callable(value.value) and type(value.value) is not type(sys):
            return None  # such as a library's own flag
        return {"there": True, "absent": False}.get(value.state)
    if isinstance(value, (Module, Definition, Kernel)):
        return True
    return bool(value) if is_constant(value) else None


def either(*values: Any) -> Any:
    """Returns what is known of a name that has one of these values."""
    if all(type(value) is type(values[0]) and value == values[0] for value in values):
        return values[0]
    known = next((value for value in values if isinstance(value, (Library, Kernel, Pattern))), UNKNOWN)
    return Library(known.name) if isinstance(known, Library) else known


def computed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Applies a function without side effects to constants."""
    try:
        result = function(*arguments) if all(map(is_constant, arguments)) else UNKNOWN
    except Exception:
        return UNKNOWN
    return result if is_constant(result) else UNKNOWN


def joined(*parts: Any) -> str | Pattern:
    texts = (str(part) if is_constant(part) else getattr(part, "glob", "*") for part in parts)
    return "".join(texts) if is_constant(parts) else Pattern("".join(texts))


def compared(comparison: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(comparison, (ast.Is, ast.IsNot)) and right is None and not is_constant(left):
        is_there = truth(left)
        return UNKNOWN if is_there is None else is_there == isinstance(comparison, ast.IsNot)
    return computed(OPERATORS[type(comparison)], left, right)


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Div: operator.truediv, ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt,
    ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items, ast.NotIn: lambda item, items: item not in items,
}  # fmt: skip
# What scripts compute their sys.path and their conditions from.
CONSTANTS: dict[str, Any] = {
    "typing.TYPE_CHECKING": False, "typing_extensions.TYPE_CHECKING": False, "sys.platform": sys.platform,
    "sys.version_info": tuple(sys.version_info), "os.name": os.name,
    **{f"{module}.{name}": getattr(os, name) for module in ("os", "os.path") for name in ("sep", "pardir", "curdir")},
}  # fmt: skip
_PATH_FUNCTIONS = ("abspath", "realpath", "dirname", "join", "normpath", "split", "expanduser")
PURE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "builtins.str": str, "builtins.bool": bool, "os.getcwd": os.getcwd, "os.fspath": os.fspath, "pathlib.Path": Path,
    "pathlib.Path.cwd": Path.cwd, **{f"os.path.{name}": getattr(os.path, name) for name in _PATH_FUNCTIONS},
}  # fmt: skip
PURE_METHODS = ("resolve", "absolute", "joinpath", "as_posix", "expanduser", "startswith", "endswith", "format")
