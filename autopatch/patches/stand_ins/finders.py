"""Decides, for each import of a CUDA-only package, whether it gets the stand-in, the real package or nothing.

A stand-in serves only part of its package. So a library that probes for the package is told that it is absent, and
keeps to its own fallback. The script's probes, and every import that has no fallback, get the stand-in.
"""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.stand_ins import probes
from autopatch.patches.torch import callers

_loaded: dict[str, Finder] = {}  # the stand-ins that have been imported
_rules: dict[str, str] = {}  # the rule of each


@dataclass(frozen=True)
class Finder:
    """Is what a rule's ``finder`` key names. ``engine.stand_ins`` calls it."""

    hides_installed: bool = False
    answers_script_probes: bool = True
    # For each package, a module that only its port to Ascend has. That port is left alone on an NPU.
    ascend_ports: Mapping[str, str] = field(default_factory=dict)

    def choose(
        self, installed: ModuleSpec | None, stand_in: ModuleSpec, applies: Callable[[], bool]
    ) -> ModuleSpec | None:
        """Returns the spec to import, or None for none. ``applies`` tests the rule's conditions, such as the device."""
        if installed is not None and installed.origin is None and not _is_in_environment(installed):
            installed = None  # a mere folder of that name, such as the checkout that the package was built from
        if installed is not None and not (self.hides_installed and _is_in_environment(installed)):
            return installed
        if installed is not None and probes.is_find_spec():
            return installed  # nothing is being loaded
        is_wanted = self.is_wanted()
        if installed is None and not is_wanted:
            return None
        if "torch" not in sys.modules and importlib.util.find_spec("torch") is not None:
            importlib.import_module("torch")  # only torch can tell the device
        if not applies() or (installed is not None and self._is_ascend_port(stand_in.name)):
            return installed
        if not is_wanted:
            raise _absent(stand_in.name)  # the next finder would load the installed package
        return stand_in

    def is_wanted(self) -> bool:
        """Says whether the import that is under way gets the stand-in."""
        frame = probes.prober()
        if frame is None:
            return True
        # Megatron is told that CUDA is there, as a script is, but it has fallbacks for all of these packages.
        if not self.answers_script_probes or probes.package_of(frame) == "megatron":
            return False
        return callers.Audience().includes(frame.f_code, frame.f_globals)

    def loaded(self, name: str, rule: str) -> None:
        """Keeps a stand-in hidden from probes, which the import system would now answer from ``sys.modules``."""
        _loaded[name], _rules[name] = self, rule
        if _Unserved not in sys.meta_path:
            sys.meta_path.append(_Unserved)
        if not getattr(builtins.__import__, "_hides_stand_ins", False):
            _hide_from_probes()

    def _is_ascend_port(self, name: str) -> bool:
        return name in self.ascend_ports and context.device() == "npu" and _is_installed(self.ascend_ports[name])


where_missing = Finder()
instead_of_installed = Finder(hides_installed=True)
unless_ascend_port = Finder(
    hides_installed=True,
    ascend_ports={"apex": "apex.optimizers.npu_fused_adam", "liger_kernel": "triton.backends.ascend"},
)
only_if_required = Finder(answers_script_probes=False)


def has_stand_in(package: str) -> bool:
    return (
        package not in ("finders", "probes") and PathFinder.find_spec(package, [os.path.dirname(__file__)]) is not None
    )


def _is_in_environment(spec: ModuleSpec) -> bool:
    """Says whether pip installed a package. If not, it is the program's own, and may well run on any device."""
    path = spec.origin or next(iter(spec.submodule_search_locations or [""]))
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def _is_installed(module: str) -> bool:
    """Looks for a dotted module on disk, without importing its packages."""
    path: list[str] | None = None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, path)) is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return True


def _is_stand_in(name: str) -> bool:
    return name in _loaded and str(getattr(sys.modules.get(name), "__file__", "")).startswith(os.path.dirname(__file__))


def _is_hidden(module: object) -> bool:
    name = module.partition(".")[0] if isinstance(module, str) else ""
    return _is_stand_in(name) and not _loaded[name].is_wanted()


class _Unserved:
    """Is the last finder on ``sys.meta_path``, and explains why a part of a package is missing."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        package = name.partition(".")[0]
        if package != name and _is_stand_in(package) and not probes.is_find_spec():
            # Without a name attribute, "from package import x" passes this message on.
            raise ModuleNotFoundError(
                f'autopatch: rule "{_rules[package]}" stands in for {package}, and does not serve {name}. '
                "Replace the code that needs it with a rule of your own."
            )


def _absent(module: str) -> ModuleNotFoundError:
    name = module.partition(".")[0]
    return ModuleNotFoundError(f"No module named {name!r}", name=name)


def _hide_from_probes() -> None:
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

    @wraps(find_spec)
    def find_unless_hidden(name: str, package: str | None = None) -> ModuleSpec | None:
        if not _is_hidden(name):
            return find_spec(name, package)
        if "." in name:  # find_spec imports the parent
            raise _absent(name)
        return None

    probes.FIND_SPEC_CODES.add(find_unless_hidden.__code__)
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
