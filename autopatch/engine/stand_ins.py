"""Serves a whole package from autopatch's own folder, under the package's name: an ``add`` rule with a ``finder``.

The finder is asked at each import, since the answer depends on who imports the package and on what is installed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Protocol

from autopatch.base import layout
from autopatch.engine import rule_code
from autopatch.rebind.slots import namespace
from autopatch.table.rules import Rule


class Finder(Protocol):
    def choose(
        self, installed: ModuleSpec | None, stand_in: ModuleSpec, applies: Callable[[], bool]
    ) -> ModuleSpec | None:
        """Returns the spec to import. ``applies`` tests the rule's conditions."""

    def loaded(self, name: str, rule: str) -> None:
        """Is called once the stand-in has been imported."""


def finder_of(rule: Rule) -> Finder:
    finder: Finder = rule_code.load(rule, lambda _name: False, rule.finder)
    return finder


def spec_of(rule: Rule) -> ModuleSpec:
    """Returns a spec that loads the rule's module or package under the name of its target."""
    path = os.path.join(layout.PACKAGE, *str(rule.code_module).split(".")[1:])
    file = os.path.join(path, "__init__.py") if os.path.isdir(path) else f"{path}.py"
    spec = spec_from_file_location(rule.target.path, file)
    assert spec is not None
    return spec


def is_loaded(rule: Rule) -> bool:
    """Says whether the module that has the target's name is the rule's stand-in."""
    return bool(namespace(sys.modules.get(rule.target.path)).get("__file__") == spec_of(rule).origin)
