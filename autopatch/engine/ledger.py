"""Installs patches, and knows what they displaced, so that any of them can be taken back.

Say that ``lib.f`` is wrapped by the rules A and B, and that ``app`` has run ``from lib import f``. A *slot* is one
place that holds the function: here ``lib.f`` and ``app.f``. The function has one *stack*, whose *layers* are ``f``,
``A(f)`` and ``B(A(f))``. ``apply`` works in three steps:

1. It searches for the slots that no rule names, and finds ``app.f``.
2. It runs each rule's code to build the layers. The reference to ``f`` that A keeps is made after the search, and so
   is never taken for a stale copy.
3. Under a lock, it writes ``B(A(f))`` into both slots, and the *journal* notes what they held.

``retract([A])`` builds ``B(f)`` and swaps that in the same way. ``undo`` plays the journal backwards.
"""

from __future__ import annotations

import _thread
import os
import sys
import threading
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

from autopatch.base.errors import RuleProblem
from autopatch.engine.counting import Tally
from autopatch.engine.host import Host
from autopatch.engine.stack import Layer, Patch, Place, Stack, name_for_pickle, with_counter
from autopatch.rebind import descriptors, references
from autopatch.rebind.own_code import Kept, own_code
from autopatch.rebind.references import Search
from autopatch.rebind.slots import Journal, Slot, namespace
from autopatch.table.rules import Rule

# Held only while objects are swapped. A rule's code may import, so it never runs under this lock.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
# The ids of what was patched and restored. An old ledger may still hold one, so its reference count tells nothing.
_restored: set[int] = set()


class _Job:
    """Holds the new patches of one stack, from the search for old references until they are installed."""

    def __init__(self, stack: Stack, count: int | None) -> None:
        self.stack, self.count = stack, count
        self.earlier = list(stack.patches)
        self.patches: list[Patch] = []
        self.search: Search | None = None
        self.shared = stack.shared
        self.layers: dict[object, Layer] = {}

    def all_patches(self) -> list[Patch]:
        """Returns one patch for each rule. A new one replaces an earlier one, as when a module is imported again."""
        return list({patch.rule: patch for patch in (*self.earlier, *self.patches)}.values())


class Ledger:
    def __init__(self, host: Host) -> None:
        self.journal = Journal()
        self._host = host
        self._stacks: list[Stack] = []
        self._by_slot: dict[object, Stack] = {}
        self._by_object: dict[int, Stack] = {}
        # The references that a replacement class had before it was installed, which undo leaves alone.
        self._known_before: dict[int, Kept] = {}

    def apply(self, patches: Sequence[Patch], report: Callable[[Sequence[Patch]], None]) -> list[Patch]:
        """Installs patches together, with one search for all, and returns those whose outcome it set.

        ``report`` first gets the patches that could not be built. If it raises, none is installed.
        """
        with _lock:
            jobs = self._jobs(patches)
        # Search before any rule's code is given an original: what it stores from then on is its own.
        searches = self._searches(jobs)
        references.find(searches)
        modules = len(sys.modules)
        for job in jobs:
            self._build(job)
        unbuilt = [patch for job in jobs for patch in job.all_patches() if patch.problem]
        report(unbuilt)
        self._note_known_names(jobs)
        with _lock:
            raced = [job for job in jobs if job.stack.patches != job.earlier]
            jobs = [job for job in jobs if job.stack.patches == job.earlier]
            self._install(jobs, look_again=len(sys.modules) != modules or _thread._count() > 0)
        again = [patch for job in raced for patch in job.patches]  # another thread got there first
        return [
            *(patch for job in jobs for patch in job.stack.patches if patch not in unbuilt),
            *(self.apply(again, report) if again else ()),
        ]

    def retract(self, rules: Collection[Rule]) -> list[Patch]:
        """Rebuilds each stack that has one of these rules without them, and returns the patches that remain in it."""
        jobs = []
        for stack in list(self._stacks):
            if any(patch.rule in rules for patch in stack.patches):
                job, cache = _Job(stack, None), dict[object, Any]()
                job.earlier = [patch for patch in stack.patches if patch.rule not in rules]
                if stack.shared is not stack.original:
                    layers = stack.original.with_all_above()[1:]
                    kept = [_own_code(layer.value, stack.patches[0], cache) for layer in layers]
                    kept += filter(None, [self._known_before.get(id(stack.shared.value))])
                    job.search = Search(stack.shared.value, kept, deep=stack.is_searched_deeply(stack.patches))
                jobs.append(job)
        references.find([job.search for job in jobs if job.search])
        for job in jobs:
            for patch in job.earlier:
                patch.overridden_by = None
            self._build(job)
        with _lock:
            self._install(jobs, look_again=False)
        return [patch for job in jobs for patch in job.earlier]

    def add(self, rule: Rule, slot: Slot, code: Any, tally: Tally) -> Any:
        """Fills an empty slot, and returns what it put there."""
        value = with_counter(code, None, rule, tally, self._host)
        if value is not code:
            name_for_pickle(value, None, rule, slot)
        self.journal.write(slot, value)
        if isinstance(value, types.ModuleType) and isinstance(slot.owner, types.ModuleType):
            self.journal.write(Slot(sys.modules, rule.target.path), value)
        return value

    def original_at(self, slot: Slot) -> Any:
        """Returns what a slot would hold if nothing were patched."""
        raw = slot.read()
        if (stack := self._stack_at(slot)) is not None:
            raw = stack.places[slot.identity].before
        stack = self._by_object.get(id(descriptors.inner(raw)))
        if stack is None or descriptors.inner(raw) is stack.original.value:
            return raw
        return descriptors.bind_like(stack.original.value, raw, slot.key) if slot.in_class else stack.original.value

    def function_of(self, rule: Rule) -> Any:
        """Returns what a rule's code made of its target, or None if the rule is not installed."""
        for stack in self._stacks:
            for layer in stack.original.with_all_above():
                if rule in layer.above:
                    value = layer.above[rule].value
                    return value.__wrapped__ if getattr(value, "_autopatch_rule", None) is rule else value
        return None

    def undo(self) -> None:
        with _lock:
            self.journal.undo()
            # Names imported since the patch hold it too, and the journal never saw them.
            searches = []
            for stack in self._stacks:
                _restored.add(id(stack.original.value))
                for layer in stack.original.with_all_above()[1:]:
                    known = self._known_before.get(id(layer.value))
                    if known is not None or hasattr(layer.value, "_autopatch_rule"):
                        deep = known is None or stack.is_searched_deeply(stack.patches)
                        searches.append(Search(layer.value, [known] if known else [], deep=deep))
                        searches[-1].new = stack.original.value
            references.find(searches)
            references.rebind(searches, Journal())

    def _stack_at(self, slot: Slot) -> Stack | None:
        stack = self._by_slot.get(slot.identity)
        return stack if stack and slot.read() is stack.places[slot.identity].after else None

    def _jobs(self, patches: Sequence[Patch]) -> list[_Job]:
        jobs: dict[Stack, _Job] = {}
        for patch in patches:
            slot = patch.slot
            # Taken before we hold a reference ourselves; the call itself holds one.
            count = sys.getrefcount(slot.read()) - 1 if type(slot.read()) is types.FunctionType else None
            stack = self._stack_at(slot)
            if stack is None:
                stack = self._stack_for(Place(slot))
            if stack.patches or slot.stored() is not slot.read() or id(slot.read()) in _restored:
                count = None
            job = jobs.setdefault(stack, _Job(stack, count))
            same = (p for p in stack.patches if p.rule is patch.rule and p.slot.identity == slot.identity)
            if not any(same) or not self._is_current(stack, slot):
                job.patches.append(patch)
        return [job for job in jobs.values() if job.patches]

    def _is_current(self, stack: Stack, slot: Slot) -> bool:
        """Says whether a slot still holds its patch, which it does not once a reload has put the original back."""
        place = stack.places[slot.identity]
        return place.after is not place.before or descriptors.inner(place.after) is not stack.original.value

    def _stack_for(self, place: Place) -> Stack:
        stack = Stack(place, self._host)
        if stack.has_aliases:  # two targets may be two names of one function
            stack = self._by_object.setdefault(id(stack.original.value), stack)
        if not stack.places:
            self._stacks.append(stack)
        stack.places[place.slot.identity] = place
        self._by_slot[place.slot.identity] = stack
        return stack

    def _searches(self, jobs: Sequence[_Job]) -> list[Search]:
        cache: dict[object, Any] = {}
        for job in jobs:
            stack, patches = job.stack, job.all_patches()
            if not any(map(stack.rebinds_aliases, job.patches)):
                continue
            kept = []
            if job.count != 1:
                layers = stack.original.with_all_above()[1:]
                kept += [_own_code(patch.code, patch, cache) for patch in patches]
                kept += [_own_code(layer.value, patches[0], cache) for layer in layers]
            deep = stack.is_searched_deeply(patches)
            job.search = Search(stack.shared.value, kept, deep=deep, count=job.count)
            if job.count == 1:  # the target's own name is its only reference
                job.search.unseen = 0
        return [job.search for job in jobs if job.search]

    def _build(self, job: _Job) -> None:
        stack, patches = job.stack, job.all_patches()
        job.shared = stack.build(patches, None, self.journal)
        for identity, place in list(stack.places.items()):
            job.layers[identity] = stack.build(patches, place.slot, self.journal)

    def _note_known_names(self, jobs: Sequence[_Job]) -> None:
        new = {
            id(layer.value): Search(layer.value, deep=job.stack.is_searched_deeply(job.patches))
            for job in jobs
            for layer in job.layers.values()
            if job.stack.has_aliases and isinstance(layer.value, type) and id(layer.value) not in self._by_object
        }
        searches = list(new.values())
        references.find(searches)
        for search in searches:
            kept = self._known_before[id(search.old)] = Kept()
            kept.names = {(id(slot.owner), slot.key) for slot in search.slots if type(slot.key) is str}
            kept.holders = {id(slot.owner) for slot in search.slots if type(slot.key) is not str}
            kept.holders |= set(map(id, type.__subclasses__(search.old)))
            kept.holders |= {id(outer.old) for outer in search.inside}

    def _install(self, jobs: Sequence[_Job], look_again: bool) -> None:
        searches = []
        for job in jobs:
            if job.search:
                job.search.new = job.shared.value
                searches.append(job.search)
        references.rebind(searches, self.journal)
        for job in jobs:
            stack = job.stack
            stack.shared = job.shared
            stack.patches = job.all_patches()
            for identity, layer in job.layers.items():
                self._write(job, stack.places[identity], layer)
            if stack.has_aliases:
                for layer in stack.original.with_all_above():
                    self._by_object.setdefault(id(layer.value), stack)
            stale = list(dict.fromkeys(job.search.all_stale())) if job.search else []
            for patch in job.patches:
                patch.stale = stale if stack.rebinds_aliases(patch) else []
        if look_again:
            self._rebind_new_imports([job for job in jobs if job.search])

    def _write(self, job: _Job, place: Place, layer: Layer) -> None:
        value = layer.value
        if layer is job.stack.original:
            if place.after is place.before:
                return
            value = place.stored_before  # its last rule was taken back
        elif place.slot.in_class:
            value = descriptors.bind_like(value, layer.descriptor or place.before, place.slot.key)
        try:
            self.journal.write(place.slot, value)
            place.after = place.slot.read()
        except Exception as error:
            for patch in job.patches:
                patch.problem = RuleProblem(f"{patch.rule.target.text} cannot be changed: {error}")

    def _rebind_new_imports(self, jobs: Sequence[_Job]) -> None:
        """Rebinds what a rule's code, or another thread, imported while the patches were being built."""
        cache: dict[object, Any] = {}
        searches = []
        for job in jobs:
            assert job.search is not None
            kept = [_own_code(patch.code, patch, cache) for patch in job.stack.patches]
            searches.append(Search(job.search.old, kept, deep=False))
            searches[-1].new = job.search.new
        references.find_in_modules(searches)
        for search in searches:
            search.slots = [slot for slot in search.slots if not slot.key.startswith("_autopatch_original_")]
        references.rebind(searches, self.journal)


def _own_code(root: Any, patch: Patch, cache: dict[object, Any]) -> Kept:
    rule = patch.rule
    home = next((name for name in reversed(rule.target.possible_modules()) if name in sys.modules), "")
    if home not in cache:
        # The target's module is never the rule's own, nor are its registries.
        names = namespace(sys.modules.get(home))
        cache[home] = {id(names), *map(id, list(names.values()))}
    key = (id(root), home, rule.code_module)
    if key not in cache:
        cache[key] = own_code(root, rule.code_module, rule.target.parts[0], cache[home])
    kept: Kept = cache[key]
    return kept
