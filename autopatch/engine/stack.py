"""Combines all rules on one object into one patch: at most one replacement, with the wraps nested around it."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from autopatch.base.errors import RuleProblem
from autopatch.engine.counting import Tally
from autopatch.engine.host import Host
from autopatch.rebind import descriptors
from autopatch.rebind.slots import ABSENT, AttributeSlot, Bookkeeping, Journal, Slot, is_c_class, namespace
from autopatch.table.rules import Rule, conflict

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)
_OUR_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (__file__, descriptors.__file__))


class Patch(Bookkeeping):
    """Holds a rule whose target was found and whose code is loaded."""

    __slots__ = ("code", "order", "overridden_by", "problem", "rule", "slot", "stale", "tally")

    def __init__(self, rule: Rule, order: tuple[int, int], slot: Slot, code: Any, tally: Tally) -> None:
        self.rule, self.order, self.slot, self.code, self.tally = rule, order, slot, code, tally
        self.problem: RuleProblem | None = None
        self.overridden_by: Rule | None = None
        self.stale: list[str] = []


class Layer(Bookkeeping):
    """Holds the target as it is after some of its rules. The bottom layer is the original."""

    __slots__ = ("above", "descriptor", "value")

    def __init__(self, value: Any, descriptor: Any = None) -> None:
        self.value = value
        self.descriptor = descriptor  # set when a rule made its own property or static method
        self.above: dict[Rule, Layer] = {}

    def with_all_above(self) -> list[Layer]:
        return [self, *(layer for above in self.above.values() for layer in above.with_all_above())]


class Place(Bookkeeping):
    """Holds a slot (an attribute or registry entry) that a rule targets, with its value before and after patching."""

    __slots__ = ("after", "before", "slot", "stored_before")

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.before = self.after = slot.read()
        self.stored_before = slot.stored()  # absent, for what a class inherits


class Stack:
    """Holds the patches of one object, and the layers that they build on top of it."""

    def __init__(self, place: Place, host: Host) -> None:
        self._host = host
        slot, raw = place.slot, place.before
        substitute = descriptors.stand_in(slot, raw)
        self.original = Layer(substitute or (descriptors.inner(raw) if slot.in_class else raw))
        self.shared = self.original  # the layer that the object's aliases point to now
        self.patches: list[Patch] = []
        self.places: dict[object, Place] = {}
        # Only a function or a class has aliases: patching a 1 must not change every other 1, and patching
        # an inherited method must not change the base class.
        value = self.original.value
        inherited = isinstance(slot, AttributeSlot) and slot.stored() is ABSENT
        is_lazy_name = issubclass(type(slot.owner), types.ModuleType)
        self.has_aliases = callable(value) and not (substitute or is_c_class(value) or (inherited and not is_lazy_name))

    def rebinds_aliases(self, patch: Patch) -> bool:
        """Says whether a patch also applies to the object's aliases, such as ``from lib import f`` creates."""
        return self.has_aliases and bool(patch.rule.aliases)

    def is_searched_deeply(self, patches: Sequence[Patch]) -> bool:
        return self._host.searches_heap_for(self.original.value) and any(p.rule.aliases is True for p in patches)

    def build(self, patches: Sequence[Patch], slot: Slot | None, journal: Journal) -> Layer:
        """Returns the top layer for one targeted slot, or with None for the aliases. Layers are cached."""
        here = slot.identity if slot else None
        usable = [p for p in patches if not p.problem and (self.rebinds_aliases(p) or p.slot.identity == here)]
        usable.sort(key=lambda patch: patch.order)
        layer = self.original
        for patch in [*_replacement(usable), *(p for p in usable if p.rule.action == "wrap")]:
            if patch.rule not in layer.above:
                try:
                    layer.above.setdefault(patch.rule, _apply(patch, layer, journal, self._host))
                except Exception as error:
                    patch.problem = as_problem(error)
                    continue
            layer = layer.above[patch.rule]
        return layer


def as_problem(error: BaseException) -> RuleProblem:
    """Converts an exception from a rule's code into a ``RuleProblem`` that names the line that raised it."""
    import traceback

    if isinstance(error, RuleProblem):
        return error
    frames = traceback.extract_tb(error.__traceback__)
    outside = [f for f in frames if "importlib" not in f.filename and not f.filename.startswith(_OUR_FOLDERS)]
    where = f" ({outside[-1].filename}, line {outside[-1].lineno})" if outside else ""
    return RuleProblem(f"Its code raised {type(error).__name__}: {error}{where}")


def _replacement(patches: Sequence[Patch]) -> list[Patch]:
    candidates = [patch for patch in patches if patch.rule.action == "replace"]
    if not candidates:
        return []
    highest = max(map(_priority, candidates))
    winner, *rivals = [patch for patch in candidates if _priority(patch) == highest]
    for patch in candidates:
        if patch in rivals:
            patch.problem = RuleProblem(conflict(winner.rule, patch.rule))
        elif patch is not winner:
            patch.overridden_by = winner.rule
    return [winner]


def _priority(patch: Patch) -> tuple[bool, bool, tuple[int, ...]]:
    """Ranks the rules that replace one object. An override beats a plain rule, and a user's override beats ours."""
    rule = patch.rule
    return rule.override, rule.override and not rule.built_in, patch.order if rule.later_wins else ()


def _apply(patch: Patch, below: Layer, journal: Journal, host: Host) -> Layer:
    value, descriptor = patch.code, below.descriptor
    if patch.rule.action == "wrap":
        # A class decorator may change the class itself and return it.
        with journal.watching(below.value) if isinstance(below.value, type) else nullcontext():
            value = patch.code(below.value)
        if value is None and callable(below.value):
            raise RuleProblem("Its code returned None. A wrap takes the original and returns the replacement.")
    if descriptors.is_descriptor(value):
        descriptor, value = value, descriptors.inner(value)
    if isinstance(value, type) and "<locals>" in value.__qualname__ and isinstance(below.value, type):
        value.__name__ = below.value.__name__
        name_for_pickle(value, below.value, patch.rule, patch.slot)
    made = with_counter(value, below.value, patch.rule, patch.tally, host)
    if made is not value:
        name_for_pickle(made, below.value, patch.rule, patch.slot)
    return Layer(made, descriptor)


def with_counter(value: Any, original: Any, rule: Rule, tally: Tally, host: Host) -> Any:
    """Returns what is installed for a rule: a function inside the host's call counter, and anything else unchanged."""
    if isinstance(value, _FUNCTIONS):
        return host.make_patch(value, original, rule, tally)
    if rule.check:
        raise RuleProblem('"check" compares calls of a function. For a class, make its forward the target.')
    tally.calls = None
    return value


def name_for_pickle(new: Any, old: Any, rule: Rule, slot: Slot) -> None:
    """Sets the module and qualified name by which pickle finds ``new``, also in a process without autopatch."""
    owner, key = slot.owner, slot.key
    with suppress(Exception):
        home = namespace(sys.modules[old.__module__])
        if rule.aliases and old.__qualname__.partition(".")[0] in home:
            new.__module__, new.__qualname__ = old.__module__, old.__qualname__
            return
    if slot.in_class:
        new.__module__, new.__qualname__ = owner.__module__, f"{owner.__qualname__}.{key}"
    elif issubclass(type(owner), types.ModuleType):
        new.__module__, new.__qualname__ = owner.__name__, key
