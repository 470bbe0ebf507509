"""Follows a script's imports through its project, and into the libraries."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from autopatch.base.errors import UsageError, nearest
from autopatch.doctor.porting import catalogue, project, values
from autopatch.doctor.porting.entries import WHENS, Entry, When
from autopatch.doctor.porting.expressions import bound_names
from autopatch.doctor.porting.libraries import Libraries, is_module
from autopatch.doctor.porting.project import Project
from autopatch.doctor.porting.statements import Statements
from autopatch.doctor.porting.values import UNKNOWN, Caught, Library, Module, Place, Scope
from autopatch.doctor.porting.verdicts import Outcome, shown

# A module that mentions one of these may get names in ways that reading cannot follow.
_MAKE_NAMES = {"__getattr__", "globals", "locals", "vars", "exec", "modules", "__path__", "__dict__"}


class Report(NamedTuple):
    entries: list[Entry]
    files: int  # how many of the project's were read
    unfollowed: list[str]  # the file and line of each import by a name that only a run could tell
    libraries: list[str]  # the modules and names that the project imports from elsewhere


def read(program: list[str], folder: str, libraries: Libraries) -> Report:
    """Makes the porting report of a script, or of "-m" and a module. ``folder`` is the first on its ``sys.path``."""
    *flag, name = program
    walk = Walk(Project(folder, libraries.patched, name.partition(".")[0] if flag else ""), libraries)
    sys.meta_path.insert(1, walk.project)
    sys.setrecursionlimit(10_000)  # the walk takes several frames for each block and each import
    if not flag:
        walk.run_script(name)
    elif not walk.run_module(name):
        raise UsageError(f"there is no module {name} that python -m could run.")
    files = sum(module.tree is not None for module in walk.modules.values())
    return Report(walk.verdicts.entries(), files, walk.unfollowed(), sorted(walk.imported_libraries))


class Walk(Statements):
    def __init__(self, project: Project, libraries: Libraries) -> None:
        super().__init__(project, libraries)
        self.modules: dict[str, Module] = {}
        self.imported_libraries: set[str] = set()
        self._lazy: set[tuple[Module, str, When]] = set()  # the lazy names that have been followed
        self._computed_imports: dict[str, bool] = {}  # by file and line, each with whether it was followed
        self._off_the_path: dict[str, str] = {}  # top-level modules, each with its folder

    def run_script(self, file: str) -> None:
        self._run_main(self._read("__main__", os.path.abspath(file), None), "")

    def run_module(self, name: str) -> bool:
        """Reads what ``python -m name`` would run, and says whether there is such a module."""
        top = self.project.find(name.partition(".")[0]) or self._find_off_the_path(name.partition(".")[0])
        chain: list[Module] = []
        for part in (*name.split("."), "__main__"):
            if chain and chain[-1].folders is None and part == "__main__":
                break
            spec = project.find_in(part, chain[-1].folders or []) if chain else top
            if spec is None:
                return False
            chain.append(self._from_spec(f"{chain[-1].name}.{part}" if chain else part, spec))
        main = chain.pop()
        del self.modules[main.name]  # an import of that name would run the file again
        self.modules["__main__"] = main
        self._check_path(name.partition(".")[0], Place(main, main.scope), 1)
        if chain:
            self.import_module(chain[-1].name, Place(main, main.scope), 1)
        self._run_main(main, main.name.rpartition(".")[0])
        return True

    def _run_main(self, main: Module, package: str) -> None:
        main.scope.names.update(__name__="__main__", __package__=package or None)
        self._load(main, Place(main, main.scope), 1)
        self.read_functions()

    # The project's modules

    def _from_spec(self, name: str, spec: ModuleSpec) -> Module:
        folders = spec.submodule_search_locations
        return self._read(name, spec.origin or "", None if folders is None else list(folders))

    def _read(self, name: str, file: str, folders: list[str] | None) -> Module:
        module = self.modules[name] = Module(name, file, folders)
        package = name if folders is not None else name.rpartition(".")[0]
        module.scope.names.update(__name__=name, __file__=file, __package__=package)
        if file.endswith(".py") or name == "__main__":
            try:
                module.tree = project.parse(file)
            except SyntaxError as error:
                module.syntax_error = error
        module.is_open = bool(file) and module.tree is None
        if module.tree is not None:
            nodes = list(ast.walk(module.tree))
            module.bound = set(bound_names(module.tree))
            module.changing = {n for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for n in node.names}
            module.scope.names.update(dict.fromkeys(module.changing, UNKNOWN))
            mentioned = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
            has_getattr = any(getattr(node, "name", "") == "__getattr__" for node in module.tree.body)
            module.is_open = has_getattr or not _MAKE_NAMES.isdisjoint(mentioned)
        return module

    def _load(self, module: Module, importer: Place, line: int) -> None:
        """Reads a module's body, unless it has been read for an import that is at least as sure to run."""
        when, guard = importer.when, importer.guard
        if error := module.syntax_error:
            outcome = Outcome("blocks", f"Python {sys.version.split()[0]} cannot read the file.", "Mend it.")
            place = Place(module, module.scope, when, guard)
            self.verdicts.fail(place, error.lineno or 1, "source", "SyntaxError", error.msg, outcome)
        if module.tree is None or module.is_loading:
            return
        if module.walks.get((when, guard)):
            raise Caught
        is_read = (when, guard) in module.walks or any(
            WHENS.index(earlier) <= WHENS.index(when) and (not had_guard or when == "never")
            for earlier, had_guard in module.walks
        )
        if is_read:
            return
        module.is_loading, module.walks[when, guard] = True, False
        try:
            self.run_block(module.tree.body, Place(module, module.scope, when, guard))
        except Caught:
            module.walks[when, guard] = True
            raise
        finally:
            module.is_loading = False

    def has_module(self, name: str) -> bool:
        return name in self.assigned or (self._top_level(name) is not None and name not in self._off_the_path)

    def _top_level(self, name: str) -> Module | None:
        if name not in self.modules:
            spec = self.project.find(name)
            if spec and spec.origin is None and self.libraries.stand_in_rule(name):
                return None  # a mere folder of that name does not hide a stand-in
            is_provided = self.libraries.rule_on(name) or self.libraries.is_installed(name)
            if spec := spec or (None if is_provided else self._find_off_the_path(name)):
                self._from_spec(name, spec)
        return self.modules.get(name)

    def _find_off_the_path(self, name: str) -> ModuleSpec | None:
        if (found := self.project.find_off_the_path(name)) is None:
            return None
        self._off_the_path[name] = found[1]
        return found[0]

    def _check_path(self, name: str, place: Place, line: int) -> None:
        """Lists the first import of a package that is in the project, but not where Python looks."""
        folder = self._off_the_path.get(name)
        if folder and folder not in self.project.path and not self.project.has_unknown_path:
            shown = os.path.relpath(folder)
            advice = f"Install the project with pip install -e, or run with PYTHONPATH={shown}"
            outcome = Outcome("blocks", f"It is in the folder {shown}, where Python does not look.", advice)
            self.verdicts.fail(place, line, "package", name, name, outcome, is_import=True)
            if place.is_certain:
                del self._off_the_path[name]

    def _submodule(self, parent: Module, name: str) -> Module | None:
        full = f"{parent.name}.{name}"
        if full not in self.modules and (spec := project.find_in(name, parent.folders or [])):
            self._from_spec(full, spec)
        return self.modules.get(full)

    # Imports

    def run_import(self, node: ast.Import | ast.ImportFrom, place: Place) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                found = self.import_module(alias.name, place, node.lineno)
                if not alias.asname and top != alias.name:
                    is_there = isinstance(found, Library) and found.state == "there"
                    found = Library(top, "there", sys.modules[top]) if is_there else self.modules.get(top, Library(top))
                self.bind(alias.asname or top, found, place)
            return
        package = place.module.scope.get("__package__")
        name = values.computed(importlib.util.resolve_name, "." * node.level + (node.module or ""), package)
        if name is UNKNOWN and package is not UNKNOWN:
            advice = "Start the script as a module of its package, with -m."
            outcome = Outcome("blocks", "A relative import reaches above the top package.", advice)
            self.verdicts.fail(place, node.lineno, "source", "ImportError", ast.unparse(node), outcome, is_import=True)
        for alias in node.names:
            value = UNKNOWN if name is UNKNOWN else self._import_name(name, alias.name, place, node.lineno)
            if alias.name == "*":
                self._bind_all(value, place)
            else:
                self.bind(alias.asname or alias.name, value, place)

    def _bind_all(self, source: Any, place: Place) -> None:
        names: dict[str, Any] = {}
        if isinstance(source, Module):
            listed = source.scope.get("__all__")
            for name in listed if isinstance(listed, (list, tuple)) else ():
                if isinstance(name, str) and name not in source.scope.names and self._submodule(source, name):
                    self.import_module(f"{source.name}.{name}", place, 1)
            names = {name: value for name, value in source.scope.names.items() if not name.startswith("__")}
        elif isinstance(source, Library) and is_module(source.value):
            names = {name: Library(f"{source.name}.{name}") for name in vars(source.value) if name[0] != "_"}
        place.scope.names.update(names)
        place.module.bound.update(names)
        place.module.is_open |= not isinstance(source, Module) or source.is_open or source.is_loading

    def import_module(self, name: str, place: Place, line: int) -> Any:
        if self._is_given(name):
            return UNKNOWN
        top, *parts = name.split(".")
        if (module := self._top_level(top)) is None:
            return self._import_library(name, "", place, line)
        self._check_path(top, place, line)
        self._enter(module, place, line)
        for part in parts:
            if (child := self._submodule(module, part)) is None:
                return self._missing(module, part, place, line, is_module=True)
            self._enter(child, place, line)
            if place.when != "never":
                module.scope.names.setdefault(part, child)
            module = child
        return module

    def _is_given(self, name: str) -> bool:
        """Says whether the project has put something of its own making in a module's place."""
        return any(prefix in self.assigned and prefix not in self.modules for prefix in catalogue.prefixes(name))

    def import_any(self, pattern: str, place: Place, line: int) -> None:
        top, *parts = pattern.split(".")
        found = [] if "*" in top else list(filter(None, [self._top_level(top)]))
        for part in parts:
            listed = ((parent, name) for parent in found for name in project.names_in(parent.folders or []))
            children = (self._submodule(parent, name) for parent, name in listed if fnmatchcase(name, part))
            found = [child for child in children if child]
        for module in found:
            with self.perhaps():
                self.import_module(module.name, place.at_best("condition"), line)
        if place.when != "never":
            self._computed_imports[f"{shown(place.module.file)}:{line}"] = bool(found)

    def unfollowed(self) -> list[str]:
        return [place for place, was_followed in self._computed_imports.items() if not was_followed]

    def _enter(self, module: Module, place: Place, line: int) -> None:
        if module.tree is None and module.file and (extension := self.verdicts.extension_of(module.name)):
            self.verdicts.imported_extension(place, line, extension, is_built=True)
        self._load(module, place, line)

    def _import_name(self, source: str, name: str, place: Place, line: int) -> Any:
        if self._is_given(f"{source}.{name}"):
            return UNKNOWN
        if self._top_level(source.partition(".")[0]) is None:
            return self._import_library(source, "" if name == "*" else name, place, line)
        module = self.import_module(source, place, line)
        if name == "*" or not isinstance(module, Module):
            return module if name == "*" else Library(f"{source}.{name}")
        value = module.scope.names.get(name, module)
        is_submodule = value is module or (isinstance(value, Module) and value.name == f"{source}.{name}")
        if is_submodule and self._submodule(module, name):
            return self.import_module(f"{source}.{name}", place, line)
        if value is module and (lazy := _lazy_import(module, name)) and (module, name, place.when) not in self._lazy:
            self._lazy.add((module, name, place.when))
            self.run_import(lazy, inner := Place(module, Scope(module.scope), place.when, place.guard))
            return inner.scope.get(name)
        if isinstance(value, Library) and value.state == "absent" and name not in _fallbacks_of(module):
            return self._missing(module, name, place, line, is_module=False)
        return self._missing(module, name, place, line, is_module=False) if value is module else value

    def _missing(self, module: Module, name: str, place: Place, line: int, *, is_module: bool) -> Any:
        full = f"{module.name}.{name}"
        if rule := self.libraries.own_rule_for(full):
            if rule.adds_module:
                self.verdicts.imported(place, line, full)
        elif extension := self.verdicts.extension_of(full):
            self.verdicts.imported_extension(place, line, extension, is_built=False)
        elif module.is_loading and not is_module:
            if place.when == "import" and len(module.walks) == 1 and not module.is_open:
                detail = f"{module.name} is still being imported, and has not defined it yet."
                outcome = Outcome("blocks", detail, "Break the circle of imports.")
                self.verdicts.fail(place, line, "source", "ImportError", full, outcome, is_import=True)
        elif not (module.is_open and (not is_module or module.tree is None or "__path__" in module.bound)):
            hint = nearest(name, module.scope.names)
            detail = f'{module.name} has no {"module" if is_module else "name"} "{name}" on this machine.'
            advice = hint.strip() if "Did you mean" in hint else ""
            branches = [node for node in getattr(module.tree, "body", ()) if isinstance(node, (ast.If, ast.Try))]
            if any(name in bound_names(node) for node in branches):
                advice = "It is defined only in code that is not reached."
            outcome = Outcome("blocks", detail, advice or "Mend the import, or build what provides it.")
            self.verdicts.fail(place, line, "source", "ImportError", full, outcome, is_import=True)
        return Library(full)

    def _import_library(self, module: str, name: str, place: Place, line: int) -> Any:
        libraries, full, top = self.libraries, f"{module}.{name}".rstrip("."), module.partition(".")[0]
        if full in values.CONSTANTS:
            return values.CONSTANTS[full]
        own, extension = libraries.own_rule_for(full), self.verdicts.extension_of(full)
        if extension and not own:
            self.verdicts.imported_extension(place, line, extension, is_built=libraries.is_installed(extension))
            return Library(full)
        if place.when == "never" or (own and libraries.is_preview):
            self.verdicts.imported(place, line, full)
            return Library(full)
        self.imported_libraries.add(full)
        # Importing every optional library would take long, and one that is installed most likely works.
        is_needed = place.is_certain or top in sys.modules or libraries.cuda_package_of(full)
        if not is_needed and libraries.is_installed(top):
            return Library(full)
        answer = libraries.load(module, name, is_guarded=bool(place.guard))
        if answer.error is not None:
            self.verdicts.import_failed(place, line, full, answer.error)
            return Library(full)
        self.verdicts.imported(place, line, full, answer.value)
        return Library(full, "there", answer.value)


def _lazy_import(module: Module, name: str) -> ast.ImportFrom | None:
    """Returns the import behind a name of a lazy package, as the package spells it out for type checkers."""
    blocks = (node for node in getattr(module.tree, "body", ()) if isinstance(node, ast.If) and module.is_open)
    for node in (node for block in blocks if "TYPE_CHECKING" in ast.unparse(block.test) for node in block.body):
        if isinstance(node, ast.ImportFrom) and (names := [each for each in node.names if name in bound_names(each)]):
            return ast.copy_location(ast.ImportFrom(node.module, names, node.level), node)
    return None


def _fallbacks_of(module: Module) -> set[str]:
    """Returns the names that a module assigns, as opposed to those that it only imports."""
    nodes = ast.walk(module.tree or ast.Module([], []))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
