"""Finds and parses the project's modules as Python would, without running any."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType

from autopatch._gate import GATE
from autopatch.base import layout

_MARKS_OF_A_ROOT = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_DEEPEST_SETUP = 4  # folders below the root


class Project:
    """Is all Python code that the script can import and that pip has not copied into the environment."""

    def __init__(self, folder: str, libraries: Collection[str], started: str = "") -> None:
        """``libraries`` are never the project's, even in a checkout. The ``started`` package of ``-m`` always is."""
        self._libraries, self._started = libraries, started
        self.path = [folder, *(entry for entry in sys.path if entry != folder)]
        self.has_unknown_path = False  # the script has added a folder that cannot be worked out
        self._folders = _up_to_the_root(Path(folder))

    def add_to_path(self, folder: str, *, first: bool) -> None:
        folder = os.path.abspath(folder)
        self.path.insert(0 if first else len(self.path), folder)
        sys.path.append(folder)  # it may hold a library

    def find(self, name: str) -> ModuleSpec | None:
        """Returns the spec of a top-level module if the script would import it from the project."""
        if BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name):
            return None
        spec = find_in(name, self.path)
        if spec is None or spec.origin is None:  # an editable install has a finder of its own
            spec = GATE.find_unhooked(name, None) or spec
        if spec is None or (name in self._libraries and name != self._started):
            return None
        places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
        if spec.origin is None and not any(map(_has_source, places)):  # such as a folder of logs named wandb
            return None
        return spec if name == self._started or (all(map(os.path.exists, places)) and _are_own(places)) else None

    def find_off_the_path(self, name: str) -> tuple[ModuleSpec, str] | None:
        """Returns a module that installing the project would provide, with the folder that holds it."""
        for folder in (str(parent / child) for parent in self._folders for child in ("", "src", "python", "lib")):
            spec = find_in(name, [folder])
            if spec and (spec.origin or any(map(_has_source, spec.submodule_search_locations or ()))):
                return spec, folder
        return None

    @cached_property
    def extensions(self) -> dict[str, tuple[str, int]]:
        """Maps each module that a setup.py of the project compiles with CUDA to that file and the line."""
        return {name: (file, line) for file in self._setup_files() for name, line in _cuda_extensions(file)}

    def is_built_with_the_script(self, setup_file: str) -> bool:
        return Path(setup_file).parent in self._folders

    def _setup_files(self) -> Iterator[str]:
        root = self._folders[-1]
        for folder, children, files in os.walk(root):
            is_deep = len(Path(folder).parts) - len(root.parts) >= _DEEPEST_SETUP
            is_environment = "pyvenv.cfg" in files or "conda-meta" in children
            children[:] = [] if is_deep or is_environment else sorted(name for name in children if name[0] != ".")
            if "setup.py" in files:
                yield os.path.join(folder, "setup.py")

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As a finder on ``sys.meta_path``, keeps a library that imports an optional package from running ours."""
        if path is None and name not in self._libraries and _is_library_importing():
            spec = PathFinder.find_spec(name)
            if spec is not None and spec.origin and _are_own([spec.origin]):
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def find_in(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.submodule_search_locations is not None:
        spec.submodule_search_locations = list(spec.submodule_search_locations)  # or it would follow sys.path
    return spec


def names_in(folders: Sequence[str]) -> list[str]:
    """Returns what may be the names of a package's submodules, with its namespace packages."""
    stems = {path.name.partition(".")[0] for folder in folders for path in Path(folder).glob("*")}
    return sorted(stem for stem in stems if stem.isidentifier() and not stem.startswith("__"))


def parse(file: str) -> ast.Module:
    """Parses a file in the encoding that it declares. Raises SyntaxError for all that Python would refuse."""
    try:
        source = Path(file).read_bytes()
        compile(source, file, "exec", dont_inherit=True)  # some errors, such as a stray return, show only here
        return ast.parse(source, file)
    except (OSError, ValueError, RecursionError) as error:
        raise SyntaxError(getattr(error, "strerror", None) or str(error)) from None


def _are_own(places: Sequence[str]) -> bool:
    return not any(map(layout.is_installed, places))


def _is_library_importing() -> bool:
    """Says whether the module that is being looked for is about to be loaded, for an installed library."""
    frame: FrameType | None = sys._getframe(1)
    is_loading = False
    while frame and (frame.f_code.co_name in ("find_spec", "_ask") or "importlib" in frame.f_code.co_filename):
        is_loading = is_loading or frame.f_code.co_name == "_find_and_load"
        frame = frame.f_back
    if frame is None or not is_loading or str(frame.f_globals.get("__name__")).startswith("autopatch."):
        return False
    return not _are_own([frame.f_code.co_filename])


def _has_source(folder: str) -> bool:
    return any(next(Path(folder).glob(pattern), None) for pattern in ("*.py", "*.so", "*/*.py", "*/*/*.py"))


def _up_to_the_root(folder: Path) -> list[Path]:
    """Returns a folder and its parents up to the repository's root, or else up to the working directory."""
    chain = [folder, *folder.parents]
    marked = (parent for parent in chain if any((parent / mark).exists() for mark in _MARKS_OF_A_ROOT))
    root = next(marked, Path.cwd() if Path.cwd() in chain[:-1] else folder)
    return chain[: chain.index(root) + 1]


def _cuda_extensions(file: str) -> Iterator[tuple[str, int]]:
    with suppress(SyntaxError):
        nodes = list(ast.walk(parse(file)))
        constants = {
            ast.unparse(node.targets[0]): node.value.value
            for node in nodes
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        }
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            names = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "name")]
            if names and ast.unparse(call.func).endswith("CUDAExtension"):
                yield _text_of(names[0], constants), call.lineno


def _text_of(node: ast.expr, constants: Mapping[str, object]) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(_text_of(part, constants) for part in node.values)
    if isinstance(node, ast.FormattedValue):
        return _text_of(node.value, constants)
    return str(node.value if isinstance(node, ast.Constant) else constants.get(ast.unparse(node), ast.unparse(node)))
