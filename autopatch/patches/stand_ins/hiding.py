"""Makes the rest of Python's import system agree with what ``finders`` has decided.

The gate is asked only about a module that is not loaded yet, and cannot keep a later finder from finding one.
"""

from __future__ import annotations

import builtins
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.stand_ins import probes

_IsWanted = Callable[[], bool]
_loaded: dict[str, tuple[str, _IsWanted]] = {}  # each stand-in that has been imported, with its rule
_looked_for: dict[str, Callable[[], bool]] = {}  # those that the script has found with find_spec


def hide_installed(package: str) -> None:
    """Keeps the finder of ``sys.path`` from finding a package."""
    find_spec = PathFinder.find_spec

    def find_others(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if name == package and path is None else find_spec(name, path, target)

    context.assign(PathFinder, "find_spec", staticmethod(find_others))


def hide_stand_in(package: str, rule: str, is_wanted: _IsWanted) -> None:
    """Keeps a loaded stand-in from probes, which the import system would answer from ``sys.modules``."""
    _loaded[package] = (rule, is_wanted)
    _LastFinder.install()
    if not getattr(builtins.__import__, "_hides_stand_ins", False):
        _wrap_imports()


def give_version(package: str, called_by_script: Callable[[], bool]) -> None:
    """Answers ``importlib.metadata.version``, which a script takes for granted once ``find_spec`` has said yes."""
    _looked_for[package] = called_by_script
    _LastFinder.install()


class _LastFinder:
    @classmethod
    def install(cls) -> None:
        if cls not in sys.meta_path:
            sys.meta_path.append(cls)

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        """Explains why a part of a package is missing."""
        package = name.partition(".")[0]
        if package != name and is_stand_in(package) and not probes.is_find_spec():
            # Without a name attribute, "from package import x" passes this message on.
            raise ModuleNotFoundError(
                f'autopatch: rule "{_loaded[package][0]}" stands in for {package}, and does not serve {name}. '
                "Replace the code that needs it with a rule of your own."
            )

    @staticmethod
    def find_distributions(query: Any = None) -> Iterator[Any]:
        """Answers a query by name. A list of all distributions, such as pip's or a logger's, gets nothing."""
        from importlib.metadata import Distribution

        package = str(getattr(query, "name", None)).replace("-", "_")
        if package in _looked_for and _looked_for[package]():
            version = getattr(importlib.import_module(package), "__version__", "0")
            files = {"METADATA": f"Name: {package}\nVersion: {version}\n"}
            yield type("StandIn", (Distribution,), {"read_text": files.get, "locate_file": None})()


def is_stand_in(name: str) -> bool:
    return name in _loaded and str(getattr(sys.modules.get(name), "__file__", "")).startswith(os.path.dirname(__file__))


def _is_hidden(module: object) -> bool:
    name = module.partition(".")[0] if isinstance(module, str) else ""
    return is_stand_in(name) and not _loaded[name][1]()


def _absent(module: str) -> ModuleNotFoundError:
    name = module.partition(".")[0]
    return ModuleNotFoundError(f"No module named {name!r}", name=name)


def _wrap_imports() -> None:
    """Wraps the three ways to reach a loaded module: the import statement, ``import_module`` and ``find_spec``."""
    bootstrap: Any = sys.modules["_frozen_importlib"]
    import_statement, import_module, find_spec = builtins.__import__, bootstrap._gcd_import, importlib.util.find_spec

    @wraps(import_statement)
    def __import__(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and _is_hidden(name):
            raise _absent(name)
        return import_statement(name, globals, locals, fromlist, level)

    @wraps(import_module)
    def _gcd_import(name: str, package: str | None = None, level: int = 0) -> Any:
        if not level and _is_hidden(name):
            raise _absent(name)
        return import_module(name, package, level)

    def find_unless_hidden(name: str, package: str | None = None) -> ModuleSpec | None:
        if not _is_hidden(name):
            return find_spec(name, package)
        if "." in name:  # find_spec imports the parent
            raise _absent(name)
        return None

    probes.FIND_SPEC_CODES.add(find_unless_hidden.__code__)
    wraps(find_spec)(find_unless_hidden)
    vars(__import__)["_hides_stand_ins"] = True
    context.assign(builtins, "__import__", _as_import_machinery(__import__))
    context.assign(bootstrap, "_gcd_import", _as_import_machinery(_gcd_import))
    for module in list(sys.modules.values()):  # many say "from importlib.util import find_spec"
        if type(module) is type(sys) and vars(module).get("find_spec") is find_spec:
            context.assign(module, "find_spec", find_unless_hidden)


def _as_import_machinery(function: Function) -> Function:
    """Gives a function the file name whose frames Python skips when it attributes a warning to an import."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function
