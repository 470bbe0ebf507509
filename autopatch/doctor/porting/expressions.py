"""Reads the project's expressions: it works out the few values that decide what is imported, and notes each use."""

from __future__ import annotations

import ast
import builtins
import importlib.util
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from autopatch.doctor.porting import catalogue, values
from autopatch.doctor.porting.libraries import Libraries, is_module
from autopatch.doctor.porting.project import Project
from autopatch.doctor.porting.values import UNKNOWN, Caught, Definition, Kernel, Library, Module, Pattern, Place, truth
from autopatch.doctor.porting.verdicts import Outcome, Verdicts

_FIND_SPEC = ("importlib.util.find_spec", "pkgutil.find_loader")
_PATH_EDITS = ("sys.path.insert", "sys.path.append", "sys.path.extend", "site.addsitedir")
_AVAILABILITY_TEST = re.compile(r"(torch|transformers|accelerate|diffusers|peft|trl)\..*\bis_\w*available")


class Expressions(ABC):
    def __init__(self, project: Project, libraries: Libraries) -> None:
        self.project, self.libraries = project, libraries
        self.verdicts = Verdicts(project, libraries)
        self.possible_failures = 0  # counts the caught errors in code that may not run
        self.assigned: set[str] = set()  # the libraries' attributes and the modules that the project itself provides

    @abstractmethod
    def import_module(self, name: str, place: Place, line: int) -> Any:
        """Follows an import of a module, and returns what it gives."""

    @abstractmethod
    def import_any(self, pattern: str, place: Place, line: int) -> None:
        """Follows an import by a computed name into each module of the project that it may be."""

    @abstractmethod
    def has_module(self, name: str) -> bool:
        """Says whether the project has a module, or gives one to ``sys.modules``."""

    @abstractmethod
    def call(self, function: Definition, arguments: Sequence[Any], place: Place, line: int) -> Any:
        """Follows a call of one of the project's functions, and returns its result."""

    @abstractmethod
    def guarded(self, place: Place, line: int) -> Place:
        """Returns the place with the guard that holds at this line."""

    @contextmanager
    def perhaps(self) -> Iterator[None]:
        """Surrounds code that may not run, so that an error in it does not decide which way a ``try`` goes."""
        try:
            yield
        except Caught:
            self.possible_failures += 1

    def evaluate(self, node: ast.AST | None, place: Place) -> Any:
        if node is None:
            return None
        read: Callable[[Any, Place], Any] = getattr(self, f"_read_{type(node).__name__}", self._read_parts)
        return read(node, place)

    def bind(self, name: str, value: Any, place: Place) -> None:
        previous = place.scope.get(name)
        if value is None and isinstance(previous, Library) and previous.state == "absent":
            return  # the usual fallback, "except ImportError: name = None"
        place.scope.names[name] = UNKNOWN if name in place.module.changing else value

    def _read_parts(self, node: ast.AST, place: Place) -> Any:
        for child in ast.iter_child_nodes(node):
            self.evaluate(child, place)
        return UNKNOWN

    def _read_later(self, node: ast.AST, place: Place) -> Any:
        """Reads a lambda or a comprehension, whose variables are its own."""
        inner = place.branch("call" if isinstance(node, ast.Lambda) else "condition")
        inner.scope.names.update(dict.fromkeys(bound_names(node), UNKNOWN))
        with self.perhaps():
            self._read_parts(node, inner)
        return UNKNOWN

    _read_Lambda = _read_ListComp = _read_SetComp = _read_DictComp = _read_GeneratorExp = _read_later

    def _read_Constant(self, node: ast.Constant, place: Place) -> Any:
        if isinstance(node.value, str) and catalogue.FLASH_ATTENTION.fullmatch(node.value):
            self.verdicts.attention(place, node.lineno, node.value)
        return node.value if values.is_constant(node.value) else UNKNOWN

    def _quietly(self, node: ast.expr, place: Place) -> Any:
        """Evaluates an operand of a comparison or an item of a list, where a string asks for nothing."""
        return node.value if isinstance(node, ast.Constant) else self.evaluate(node, place)

    def _read_Tuple(self, node: ast.Tuple | ast.List | ast.Set, place: Place) -> Any:
        items = [self._quietly(item, place) for item in node.elts]
        # A list is no constant, since it can change, but it may hold paths or the names of sources.
        return tuple(items) if isinstance(node, ast.Tuple) and values.is_constant(tuple(items)) else items

    _read_List = _read_Set = _read_Tuple

    def _read_JoinedStr(self, node: ast.JoinedStr, place: Place) -> Any:
        parts = [
            self._quietly(part.value if isinstance(part, ast.FormattedValue) else part, place) for part in node.values
        ]
        return values.joined(*parts)

    def _read_NamedExpr(self, node: ast.NamedExpr, place: Place) -> Any:
        self.bind(node.target.id, value := self.evaluate(node.value, place), place)
        return value

    def _read_BinOp(self, node: ast.BinOp, place: Place) -> Any:
        left, right = self.evaluate(node.left, place), self.evaluate(node.right, place)
        if isinstance(node.op, ast.Add) and list in (type(left), type(right)):
            return [item for side in (left, right) for item in (side if isinstance(side, list) else [side])]
        if isinstance(node.op, ast.Add) and isinstance(left, (str, Pattern)):
            return values.joined(left, right)
        function = values.OPERATORS.get(type(node.op))
        return values.computed(function, left, right) if function else UNKNOWN

    def _read_UnaryOp(self, node: ast.UnaryOp, place: Place) -> Any:
        is_true = truth(self.evaluate(node.operand, place))
        return not is_true if isinstance(node.op, ast.Not) and is_true is not None else UNKNOWN

    def _read_Compare(self, node: ast.Compare, place: Place) -> Any:
        left, right, *others = (self._quietly(part, place) for part in (node.left, *node.comparators))
        return UNKNOWN if others else values.compared(node.ops[0], left, right)

    def _read_BoolOp(self, node: ast.BoolOp, place: Place) -> Any:
        deciding, is_sure = isinstance(node.op, ast.Or), True
        value = self.evaluate(node.values[0], place)
        for operand in node.values[1:]:
            if truth(value) is deciding:
                break
            is_sure = is_sure and truth(value) is not None
            value = self._evaluate_if(is_sure or None, operand, place)
        # Whatever came before, "unknown and False" is false.
        return value if is_sure or truth(value) is deciding else UNKNOWN

    def _read_IfExp(self, node: ast.IfExp, place: Place) -> Any:
        is_true = truth(self.evaluate(node.test, place))
        first = self._evaluate_if(is_true, node.body, place)
        second = self._evaluate_if(None if is_true is None else not is_true, node.orelse, place)
        return values.either(first, second) if is_true is None else first if is_true else second

    def _evaluate_if(self, runs: bool | None, node: ast.expr, place: Place) -> Any:
        if runs:
            return self.evaluate(node, place)
        with self.perhaps():
            return self.evaluate(node, place.at_best("condition" if runs is None else "never"))
        return UNKNOWN

    def _read_Name(self, node: ast.Name, place: Place) -> Any:
        if not isinstance(node.ctx, ast.Load):
            return self.bind(node.id, UNKNOWN, place)
        module, value = place.module, place.scope.get(node.id)
        if value is UNKNOWN and node.id not in module.bound:
            if hasattr(builtins, node.id):
                return Library(f"builtins.{node.id}")
            is_given = module.is_open or node.id.startswith("__") or f"builtins.{node.id}" in self.assigned
            if place.when == "import" and not place.is_in_try and not is_given:
                outcome = Outcome("blocks", "Nothing defines or imports this name.", "Import it, or mend its spelling.")
                self.verdicts.fail(place, node.lineno, "source", "NameError", node.id, outcome)
        return self._used(value, node, place)

    def _used(self, value: Any, node: ast.expr, place: Place) -> Any:
        if isinstance(value, Kernel) and place.owner:  # a function that names a kernel may launch it in any way
            self.verdicts.launched(self.guarded(place.at_best("call"), node.lineno), node.lineno, value)
        return value

    def _read_Subscript(self, node: ast.Subscript, place: Place) -> Any:
        owner, index = self.evaluate(node.value, place), self.evaluate(node.slice, place)
        if isinstance(owner, Kernel):
            self.verdicts.launched(self.guarded(place, node.lineno), node.lineno, owner)
        if isinstance(node.slice, ast.Slice) and node.slice.lower is None and node.slice.step is None:
            return values.computed(lambda items, end: items[:end], owner, self.evaluate(node.slice.upper, place))
        if owner == Library("sys.path", "there") and index == 0:
            return self.project.path[0]
        return values.computed(lambda items, index: items[index], owner, index)

    def _read_Attribute(self, node: ast.Attribute, place: Place) -> Any:
        return self._used(self._attribute(self.evaluate(node.value, place), node, place), node, place)

    def _attribute(self, owner: Any, node: ast.Attribute, place: Place) -> Any:
        if isinstance(owner, Module):
            return owner.scope.get(node.attr)
        if isinstance(owner, Path) and node.attr in ("parent", "parents"):
            return owner.parent if node.attr == "parent" else tuple(owner.parents)
        if not isinstance(owner, Library):
            return UNKNOWN
        name, line = f"{owner.name}.{node.attr}", node.lineno
        if name in values.CONSTANTS:
            return values.CONSTANTS[name]
        if name.startswith("torch.float8_"):
            self.verdicts.feature(place, line, name)
        if owner.state == "absent":
            self.verdicts.used_absent(self.guarded(place, line), line, Library(name))
        if owner.state != "there" or not is_module(owner.value) or name in self.assigned:
            return Library(name)
        if node.attr in vars(owner.value):
            return Library(name, "there", vars(owner.value)[node.attr])
        # Looking further may import much of a lazy library, so that is done only where the answer is needed.
        is_stand_in = self.libraries.has_loaded_stand_in(name)
        if place.is_in_try or not (place.is_certain or is_stand_in):
            return Library(name)
        # A run may yet register an operator in torch.ops, or import a submodule.
        if sys.modules.get(owner.value.__name__) is not owner.value or (
            self.libraries.is_installed(name) and not is_stand_in
        ):
            return Library(name)
        answer = self.libraries.ask(name, getattr, owner.value, node.attr)
        if isinstance(answer.error, AttributeError) and not self.libraries.own_rule_for(name):
            self.verdicts.missing_attribute(self.guarded(place, line), line, owner, node.attr)
        return Library(name) if answer.error else Library(name, "there", answer.value)

    def _read_Call(self, node: ast.Call, place: Place) -> Any:
        owner = self.evaluate(node.func.value, place) if isinstance(node.func, ast.Attribute) else None
        if isinstance(node.func, ast.Attribute):
            function = self._attribute(owner, node.func, place)
        else:
            function = self.evaluate(node.func, place)
        arguments = [self.evaluate(argument, place) for argument in node.args]
        keywords = {keyword.arg or "": self._keyword(keyword, place) for keyword in node.keywords}
        if isinstance(node.func, ast.Attribute) and node.func.attr in values.PURE_METHODS and not keywords:
            method = node.func.attr
            if values.is_constant(owner):
                return values.computed(lambda owner, *rest: getattr(owner, method)(*rest), owner, *arguments)
        if isinstance(function, Definition):
            is_plain = not any(isinstance(argument, ast.Starred) for argument in node.args)
            return self.call(function, arguments if is_plain else [], place, node.lineno)
        if isinstance(function, Library):
            return self._call_library(function, arguments, keywords, node, place)
        return next((argument for argument in arguments[:1] if isinstance(argument, Kernel)), UNKNOWN)

    def _keyword(self, keyword: ast.keyword, place: Place) -> Any:
        value = self.evaluate(keyword.value, place)
        if keyword.arg in catalogue.OPTIONS and values.is_constant(value):
            self.verdicts.option(place, keyword.lineno, keyword.arg, value)
        elif (
            keyword.arg == "attn_implementation"
            and isinstance(value, str)
            and catalogue.OTHER_ATTENTION.fullmatch(value)
        ):
            self.verdicts.attention(place, keyword.lineno, value)
        return value

    def _call_library(
        self, function: Library, arguments: list[Any], keywords: dict[str, Any], node: ast.Call, place: Place
    ) -> Any:
        name, line, first = function.name, node.lineno, next(iter(arguments), UNKNOWN)
        if name in values.PURE_FUNCTIONS:
            return UNKNOWN if keywords else values.computed(values.PURE_FUNCTIONS[name], *arguments)
        if name in ("importlib.import_module", "builtins.__import__"):
            package = keywords.get("package", arguments[-1] if len(arguments) == 2 else None)
            module = values.computed(importlib.util.resolve_name, getattr(first, "glob", first), package)
            if not isinstance(module, str) or "*" in module:
                self.import_any(module if isinstance(module, str) else "*", self.guarded(place, line), line)
                return UNKNOWN
            found = self.import_module(module, self.guarded(place, line), line)
            return found if name.startswith("importlib") else UNKNOWN
        if name in _FIND_SPEC and isinstance(first, str):
            return self._find_spec(first, place, line)
        if name in _PATH_EDITS and arguments:
            self.edit_path(arguments[-1], place, first=name.endswith("insert"))
        elif name in ("builtins.exec", "builtins.globals") and place.when != "never":
            self._forget_constants(place)
        elif name == "builtins.setattr" and len(arguments) == 3 and isinstance(first, Library):
            self.assigned.add(f"{first.name}.{arguments[1]}")
        elif name == "builtins.setattr" and isinstance(first, Module):
            first.is_open = True
        elif name in catalogue.EXTENSION_BUILDERS and _has_cuda_sources(node, [*arguments, *keywords.values()]):
            title = keywords.get("name", first)
            self.verdicts.compiled(self.guarded(place, line), line, title if isinstance(title, str) else name)
        elif _AVAILABILITY_TEST.fullmatch(name) and function.state == "there" and not (arguments or keywords):
            answer = self.libraries.ask(name, function.value).value
            return answer if isinstance(answer, bool) and not self.libraries.is_preview else UNKNOWN
        elif function.state == "absent":
            self.verdicts.used_absent(self.guarded(place, line), line, function)
        else:
            self.verdicts.called(self.guarded(place, line), line, function)
        return first if isinstance(first, Kernel) else UNKNOWN  # as from wrap_triton

    def _find_spec(self, name: str, place: Place, line: int) -> Any:
        if self.has_module(name.partition(".")[0]):
            return UNKNOWN if "." in name else Library(name, "there", importlib.util)
        answer = self.libraries.ask(name, importlib.util.find_spec, name)
        if answer.error:
            return UNKNOWN
        if answer.value is None and (package := self.libraries.cuda_package_of(name)):
            outcome = Outcome("falls back", "The program looks for it, and is told that it is not there.")
            self.verdicts.add(place, line, "package", package, name, outcome)
        return answer.value and Library(name, "there", importlib.util)

    def edit_path(self, folders: Any, place: Place, *, first: bool) -> None:
        for folder in folders if isinstance(folders, (list, tuple)) else [folders]:
            if place.when == "never" or (isinstance(folder, Library) and folder.name == "sys.path"):
                continue
            if isinstance(folder, (str, Path)):
                self.project.add_to_path(str(folder), first=first)
            elif place.when != "call":
                self.project.has_unknown_path = True

    def _forget_constants(self, place: Place) -> None:
        """Allows for code such as nanoGPT's configurator, which sets a module's variables from outside."""
        names = place.module.scope.names
        names.update({name: UNKNOWN for name, value in names.items() if values.is_constant(value) and name[:2] != "__"})


def in_try(place: Place) -> Place:
    return replace(place, is_in_try=True)


def bound_names(tree: ast.AST) -> Iterator[str]:
    """Yields each name that is bound anywhere in a piece of code."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            yield name  # of a function, a class, a caught exception, a pattern or a type parameter


def _has_cuda_sources(call: ast.Call, arguments: list[Any]) -> bool:
    items = [item for value in arguments for item in (value if isinstance(value, (list, tuple)) else [value])]
    texts = [ast.unparse(call), *(repr(str(item)) for item in items if isinstance(item, (str, Path)))]
    texts += (repr(item.glob) for item in items if isinstance(item, Pattern))
    return any(re.search(r"""\.cuh?['"]|cuda_sources=(?!None|\[\]|'')|with_cuda=True""", text) for text in texts)
