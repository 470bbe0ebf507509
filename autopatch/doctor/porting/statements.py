"""Reads the project's statements in the order in which they would run, and tells sure code from the rest."""

from __future__ import annotations

import ast
import re
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from autopatch.base import guards
from autopatch.doctor.porting import catalogue, values
from autopatch.doctor.porting.entries import When
from autopatch.doctor.porting.expressions import Expressions, bound_names, in_try
from autopatch.doctor.porting.libraries import Libraries
from autopatch.doctor.porting.project import Project
from autopatch.doctor.porting.values import UNKNOWN, Caught, Definition, Kernel, Library, Module, Place, Scope
from autopatch.doctor.porting.verdicts import Outcome

_Def = ast.FunctionDef | ast.AsyncFunctionDef
_EXITS = ("sys.exit", "exit", "quit")


class Statements(Expressions):
    """Each ``_run`` method returns whether its statement surely leaves the block, as ``return`` and ``raise`` do."""

    def __init__(self, project: Project, libraries: Libraries) -> None:
        super().__init__(project, libraries)
        self._unread: deque[Definition] = deque()
        self._results: dict[object, Any] = {}  # of calls
        self._returned: list[list[Any]] = [[]]  # by each function that is being read, innermost last
        self._active: set[_Def] = set()

    @abstractmethod
    def run_import(self, node: ast.Import | ast.ImportFrom, place: Place) -> None:
        """Follows an import statement, and binds its names."""

    def guarded(self, place: Place, line: int) -> Place:
        tree = place.module.tree
        if not place.is_in_try or tree is None or not guards.is_guarded(tree, line):
            return place
        is_narrow = guards.is_guarded(tree, line, by_name=True) and place.guard != "all errors"
        return replace(place, guard="import errors" if is_narrow else "all errors")

    def run_block(self, body: Sequence[ast.stmt], place: Place) -> bool:
        for index, statement in enumerate(body):
            returns = len(self._returned[-1])
            run: Callable[[Any, Place], bool | None] = getattr(
                self, f"_run_{type(statement).__name__}", self._run_other
            )
            try:
                has_left = run(statement, place)
            except Caught:
                self._skip(body[index:], place)
                raise
            if has_left:
                self._run_branch(body[index + 1 :], place, "never")
                return True
            if len(self._returned[-1]) > returns:
                place = place.at_best("condition")
        return False

    def _skip(self, rest: Sequence[ast.stmt], place: Place) -> None:
        """Reads what a caught error has cut short. The names that it would have imported are marked as absent."""
        skipped, _ = self._run_branch(rest, place, "never")
        imports = [node for node in rest if isinstance(node, (ast.Import, ast.ImportFrom))]
        for name in (name for node in imports for name in bound_names(node)):
            value, previous = skipped.names.get(name), place.scope.names.get(name)
            if isinstance(value, Library) and not (isinstance(previous, Library) and previous.state == "there"):
                place.scope.names[name] = Library(value.name, "absent")

    def _run_branch(self, body: Sequence[ast.stmt], place: Place, when: When) -> tuple[Scope, bool]:
        branch = place.branch(when)
        with self.perhaps():
            return branch.scope, self.run_block(body, branch)
        return branch.scope, True

    def _run_one_of(self, bodies: Sequence[Sequence[ast.stmt]], place: Place) -> bool:
        """Reads alternatives, any of which may run, and keeps what is known of the names afterwards."""
        outcomes = [self._run_branch(body, place, "condition") for body in bodies]
        scopes = [scope for scope, has_left in outcomes if not has_left]
        for name in {name for scope, _ in outcomes for name in scope.names}:
            place.scope.names[name] = values.either(*(scope.get(name) for scope in scopes)) if scopes else UNKNOWN
        return not scopes

    def _run_other(self, node: ast.stmt, place: Place) -> bool:
        self.evaluate(node, place)
        return isinstance(node, (ast.Break, ast.Continue))

    def _run_Import(self, node: ast.Import | ast.ImportFrom, place: Place) -> None:
        self.run_import(node, self.guarded(place, node.lineno))

    _run_ImportFrom = _run_Import

    def _run_Expr(self, node: ast.Expr, place: Place) -> bool:
        self.evaluate(node.value, place)
        if not (isinstance(node.value, ast.Call) and ast.unparse(node.value.func) in _EXITS):
            return False
        status = node.value.args[0] if node.value.args else ast.Constant(0)
        if isinstance(status, ast.JoinedStr) or (isinstance(status, ast.Constant) and status.value):
            self._stops(node, place)
        return True

    def _run_Raise(self, node: ast.Raise, place: Place) -> bool:
        self.evaluate(node, place)
        if node.exc is not None and not ast.unparse(node.exc).startswith("SystemExit"):
            self._stops(node, place)
        return place.when != "import"  # the script's other faults are worth listing too

    def _run_Assert(self, node: ast.Assert, place: Place) -> None:
        if values.truth(self.evaluate(node.test, place)) is False:
            self._stops(node, place)

    def _stops(self, node: ast.stmt, place: Place) -> None:
        """Lists a statement that surely ends the script, as one does that insists on a package that is absent."""
        place, code = self.guarded(place, node.lineno), " ".join(ast.unparse(node).split())
        is_import = code.startswith(("raise ImportError", "raise ModuleNotFoundError"))
        if place.survives(is_import) or (place.is_certain and not place.is_in_try):
            outcome = Outcome("blocks", "The program stops itself here.", "Give it what it asks for.")
            self.verdicts.fail(place, node.lineno, "source", "a failed test", code[:100], outcome, is_import=is_import)

    def _run_Return(self, node: ast.Return, place: Place) -> bool:
        value = self.evaluate(node.value, place)
        if place.when != "never":
            self._returned[-1].append(value)
        return True

    def _run_Assign(self, node: ast.Assign | ast.AnnAssign, place: Place) -> None:
        if node.value is None:
            return
        value = self.evaluate(node.value, place)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            self._assign(target, value, place)

    _run_AnnAssign = _run_Assign

    def _run_AugAssign(self, node: ast.AugAssign, place: Place) -> None:
        value = self.evaluate(node.value, place)
        self._assign(node.target, value if isinstance(value, list) else UNKNOWN, place)

    def _assign(self, target: ast.expr, value: Any, place: Place) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, value, place)
        elif isinstance(target, (ast.Tuple, ast.List)):
            fits = isinstance(value, (tuple, list)) and len(value) == len(target.elts)
            for index, item in enumerate(target.elts):
                self._assign(item, value[index] if fits else UNKNOWN, place)
        elif isinstance(target, (ast.Attribute, ast.Subscript)):
            self._assign_inside(self.evaluate(target.value, place), target, value, place)
        else:
            self.evaluate(target, place)

    def _assign_inside(self, owner: Any, target: ast.Attribute | ast.Subscript, value: Any, place: Place) -> None:
        key = target.attr if isinstance(target, ast.Attribute) else self.evaluate(target.slice, place)
        if isinstance(owner, Module) and isinstance(key, str):
            owner.scope.names[key] = UNKNOWN
        elif isinstance(owner, Library) and "sys.path" in (owner.name, f"{owner.name}.{key}"):
            self.edit_path(value, place, first=True)
        elif isinstance(owner, Library) and isinstance(key, str):
            self.assigned.add(key if owner.name == "sys.modules" else f"{owner.name}.{key}")

    def _run_If(self, node: ast.If, place: Place) -> bool:
        is_true = values.truth(self.evaluate(node.test, place))
        if is_true is None:
            return self._run_one_of([node.body, node.orelse], place)
        self._run_branch(node.orelse if is_true else node.body, place, "never")
        return self.run_block(node.body if is_true else node.orelse, place)

    def _run_For(self, node: ast.For | ast.AsyncFor | ast.While, place: Place) -> None:
        items = None if isinstance(node, ast.While) else self.evaluate(node.iter, place)
        for name in bound_names(node):  # a later round sees what an earlier one has assigned
            if not isinstance(place.scope.get(name), (Library, Module)):
                place.scope.names[name] = UNKNOWN
        if isinstance(node, ast.While):
            self.evaluate(node.test, place)
        elif isinstance(items, (list, tuple)) and re.search(r"sys\.path|import_module", ast.unparse(node)):
            for item in items:
                self._assign(node.target, item, place)
                self._run_one_of([node.body, []], place)
            return
        self._run_one_of([node.body, node.orelse, []], place)

    _run_AsyncFor = _run_While = _run_For

    def _run_Match(self, node: ast.Match, place: Place) -> None:
        self.evaluate(node.subject, place)
        place.scope.names.update({name: UNKNOWN for case in node.cases for name in bound_names(case.pattern)})
        self._run_one_of([*(case.body for case in node.cases), []], place)

    def _run_With(self, node: ast.With | ast.AsyncWith, place: Place) -> bool:
        for item in node.items:
            self.evaluate(item, place)
        if any("suppress(" in ast.unparse(item) for item in node.items):
            return self._try(node.body, [ast.ExceptHandler(None, None, [ast.Pass()])], [], place)
        return self.run_block(node.body, place)

    _run_AsyncWith = _run_With

    def _run_Try(self, node: ast.Try, place: Place) -> bool:
        if node.handlers:
            has_left = self._try(node.body, node.handlers, node.orelse, place)
        else:
            has_left = self.run_block(node.body, place)
        return self.run_block(node.finalbody, place) or has_left

    _run_TryStar = _run_Try

    def _try(
        self, body: list[ast.stmt], handlers: list[ast.ExceptHandler], orelse: list[ast.stmt], place: Place
    ) -> bool:
        place.scope.names.update({handler.name: UNKNOWN for handler in handlers if handler.name})
        failures = self.possible_failures
        try:
            has_left = self.run_block(body, in_try(place))
        except Caught:
            if not _go_on(handlers):
                raise  # to a "try" further out
            self._run_branch(orelse, place, "never")
            return self.run_block(next(filter(_catches_imports, handlers), handlers[0]).body, place)
        if self.possible_failures == failures and all(map(_cannot_fail_otherwise, body)):
            for handler in handlers:
                self._run_branch(handler.body, place, "never")
            return has_left or self.run_block(orelse, place)
        return self._run_one_of([orelse, *(handler.body for handler in handlers)], place)

    def _run_ClassDef(self, node: ast.ClassDef, place: Place) -> None:
        for part in (*node.decorator_list, *node.bases, *node.keywords):
            value = self.evaluate(part, place)
            if isinstance(value, Library) and value.state == "absent":
                self.verdicts.used_absent(self.guarded(place, node.lineno), node.lineno, value)
        self.run_block(node.body, replace(place, scope=_ClassScope(place.scope), owner=_within(place, node.name)))
        self.bind(node.name, UNKNOWN, place)

    def _run_FunctionDef(self, node: _Def, place: Place) -> None:
        for part in (*node.args.defaults, *node.args.kw_defaults):
            self.evaluate(part, place)
        languages = [self._kernel_language(decorator, place) for decorator in node.decorator_list]
        if language := next(filter(None, languages), None):
            kernel = Kernel(f"{place.module.name}.{_within(place, node.name)}".removeprefix("__main__."), language)
            self.verdicts.defined(place, node.lineno, kernel)
            self.bind(node.name, kernel, place)
            return
        scope = place.scope.parent if isinstance(place.scope, _ClassScope) else place.scope
        assert scope is not None
        when: When = "never" if place.when == "never" else "call"
        definition = Definition(node, Place(place.module, scope, when, owner=_within(place, node.name)))
        self._unread.append(definition)
        self.bind(node.name, definition, place)

    _run_AsyncFunctionDef = _run_FunctionDef

    def _kernel_language(self, decorator: ast.expr, place: Place) -> str | None:
        value = self.evaluate(decorator, place)
        if isinstance(decorator, ast.Call):
            value = self.evaluate(decorator.func, place)
        return catalogue.KERNEL_DECORATORS.get(value.name) if isinstance(value, Library) else None

    def call(self, function: Definition, arguments: Sequence[Any], place: Place, line: int) -> Any:
        node, body = function.node, function.place
        constants = tuple(value if isinstance(value, (str, bool)) else UNKNOWN for value in arguments)
        is_replaced = self.libraries.rule_on(f"{body.module.name}.{body.owner}") is not None
        # Any other call would show nothing more than reading the function by itself does.
        is_telling = place.is_certain or _may_probe(node)
        if place.when == "never" or node in self._active or _runs_later(node) or is_replaced or not is_telling:
            return UNKNOWN
        guard, when = self.guarded(place, line).guard, place.at_best("start").when
        if guard == "all errors" and not place.guard:
            # Around a call, "except Exception" may be a fallback, or may only log that the whole program has failed.
            guard, when = "", place.at_best("condition").when
        key = node, constants, when, guard, place.is_in_try
        if key not in self._results:
            self._results[key] = Caught
            result = self._run_function(
                function, constants, replace(body, when=when, guard=guard, is_in_try=place.is_in_try)
            )
            is_plain = all("cache" in ast.unparse(decorator) for decorator in node.decorator_list)
            self._results[key] = result if is_plain else UNKNOWN
        if self._results[key] is Caught:
            raise Caught
        return self._results[key]

    def _run_function(self, function: Definition, arguments: Sequence[Any], place: Place) -> Any:
        node, scope = function.node, Scope(place.scope)
        scope.names.update(dict.fromkeys(_local_names(node), UNKNOWN))
        scope.names.update(
            zip((item.arg for item in (*node.args.posonlyargs, *node.args.args)), arguments, strict=False)
        )
        self._active.add(node)
        results: list[Any] = []
        self._returned.append(results)
        try:
            if not self.run_block(node.body, replace(place, scope=scope)):
                results.append(None)
        finally:
            self._returned.pop()
            self._active.remove(node)
        return values.either(*results) if results else UNKNOWN

    def read_functions(self) -> None:
        """Reads every function that has been defined, since any of them may be called."""
        seen = set()
        while self._unread:
            function = self._unread.popleft()
            place = function.place.at_best("never" if function.place.module.is_abandoned() else "call")
            if (function.node, place.when) not in seen:
                seen.add((function.node, place.when))
                with self.perhaps():
                    self._run_function(function, [], place)


class _ClassScope(Scope):
    """Holds the names of a class's body, which its methods do not see."""


def _within(place: Place, name: str) -> str:
    return f"{place.owner}.{name}".lstrip(".")


@cache
def _local_names(function: _Def) -> frozenset[str]:
    declared = (name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names)
    return frozenset(bound_names(function)) - {function.name, *declared}


@cache
def _runs_later(function: _Def) -> bool:
    """Says whether a call of a function need not run its body."""
    is_generator = any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(function))
    is_dispatched = any(
        re.search("dispatch|overload|_op|register", ast.unparse(each)) for each in function.decorator_list
    )
    return is_generator or is_dispatched or isinstance(function, ast.AsyncFunctionDef)


@cache
def _may_probe(function: _Def) -> bool:
    """Says whether a function is short enough to be a test such as ``is_triton_available()``."""
    return sum(isinstance(node, ast.stmt) for node in ast.walk(function)) <= 12


def _go_on(handlers: list[ast.ExceptHandler]) -> bool:
    """Says whether the handlers of one ``try`` survive a failed import."""
    lines: dict[str, Any] = {"lineno": 0, "end_lineno": 0}
    return guards.is_guarded(ast.Module([ast.Try([ast.Pass(**lines)], handlers, [], [], **lines)], []), 0)


def _catches_imports(handler: ast.ExceptHandler) -> bool:
    names = "Exception" if handler.type is None else ast.unparse(handler.type)
    return any(name in names for name in ("ImportError", "ModuleNotFoundError", "Exception"))


def _cannot_fail_otherwise(statement: ast.stmt) -> bool:
    """Says whether a statement raises only if an import in it fails."""
    if isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Return, ast.Expr)):
        value = statement.value
        if isinstance(value, ast.Call) and ast.unparse(value.func).endswith(("import_module", "__import__")):
            return all(isinstance(argument, ast.Constant) for argument in value.args)
        return value is None or isinstance(value, (ast.Constant, ast.Name))
    return isinstance(statement, (ast.Import, ast.ImportFrom, ast.Pass, ast.FunctionDef, ast.Global))
