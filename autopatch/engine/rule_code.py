"""Imports a rule's code, from ``sys.path`` or from beside its rule file."""

from __future__ import annotations

import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from autopatch._gate import GATE
from autopatch.base.errors import RuleProblem, Wait, nearest
from autopatch.table.rules import Reference, Rule

# Names the rules whose code is running now. A Python child process that such code starts skips them: it would
# otherwise load the same code, and start a child of its own.
_RUNNING_VARIABLE = "_AUTOPATCH_LOADING"
RUNNING_IN_PARENT = frozenset(os.environ.get(_RUNNING_VARIABLE, "").split())
_running: list[str] = []
_publishing = threading.RLock()  # os.environ is not safe for threads
os.register_at_fork(before=_publishing.acquire, after_in_parent=_publishing.release, after_in_child=_publishing.release)


def mark_of(rule: Rule) -> str:
    return rule.code_module or rule.name


@contextmanager
def running(rules: list[Rule]) -> Iterator[None]:
    """Lists the user's rules among ``rules`` in the environment while their code runs, for child processes to skip."""
    marks = {mark_of(rule) for rule in rules if not rule.built_in}
    _running.extend(marks)
    _publish()
    try:
        yield
    finally:
        for mark in marks:
            _running.remove(mark)
        _publish()


def _publish() -> None:
    with _publishing:
        if marks := " ".join({*_running, *RUNNING_IN_PARENT}):
            os.environ[_RUNNING_VARIABLE] = marks
        else:
            os.environ.pop(_RUNNING_VARIABLE, None)


def load(rule: Rule, cannot_finish_now: Callable[[str], bool], other: Reference | None = None) -> Any:
    """Returns the object that a rule's code, or its ``other`` reference, names. Imports its module if need be."""
    reference = other or rule.code
    if not isinstance(reference, Reference):
        return reference
    name, folder = _where(reference.module, None if rule.built_in else rule.folder)
    if name not in sys.modules:
        with running([rule]), _on_path(folder):
            __import__(name)
    if cannot_finish_now(name):  # it is the rule's code that is importing the target
        raise Wait(name)
    found: Any = sys.modules[name]
    for attribute in filter(None, reference.attribute.split(".")):
        if not hasattr(found, attribute):
            public = (item for item in dir(found) if not item.startswith("__"))
            raise RuleProblem(f'Its code, {reference}, has no "{attribute}".{nearest(attribute, public)}')
        found = getattr(found, attribute)
    return found


def _where(module: str, folder: str | None) -> tuple[str, str | None]:
    """Returns the module name to import, and the folder to put on ``sys.path`` during the import."""
    top = module.partition(".")[0]
    beside = PathFinder.find_spec(top, [folder]) if folder else None
    if beside is None or folder is None:
        return module, None
    usual = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else GATE.find_unhooked(top, None)
    if (
        usual is None
        or beside.origin is None
        or os.path.realpath(usual.origin or "") == os.path.realpath(beside.origin)
    ):
        return module, folder
    # The script can import another module by this name, so the rule's goes into a private package.
    package = f"_autopatch_rules_{zlib.crc32(os.fsencode(folder)):x}"
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [folder]
    return f"{package}.{module}", folder


class _PathEntry(str):
    """Is a ``sys.path`` entry equal only to itself, so that removing it spares the script's and other threads'."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


@contextmanager
def _on_path(folder: str | None) -> Iterator[None]:
    if folder is None:
        yield
        return
    entry = _PathEntry(folder)
    sys.path.append(entry)
    try:
        yield
    finally:
        if entry in sys.path:
            sys.path.remove(entry)
        sys.path_importer_cache.pop(entry, None)
