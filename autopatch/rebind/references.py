"""Finds every reference to a patched object, points it at the patch, and reports those that cannot be changed.

A function's reference count says how many there are to find. Most functions have only their own name, and need no
search. Module globals are searched next, and only what is left needs a pass over the garbage collector's objects. A
*holder* is an object that has a reference, and a *slot* is the place in it: a key, an index or an attribute.
"""

from __future__ import annotations

import collections
import functools
import gc
import sys
import types
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from autopatch.rebind import descriptors, subclasses
from autopatch.rebind.own_code import Kept
from autopatch.rebind.slots import (
    AttributeSlot,
    Bookkeeping,
    DictSlot,
    Journal,
    KeySlot,
    MemberSlot,
    PartialSlot,
    Slot,
    namespace,
)

_MAX_NESTING = 4  # tuples within tuples
_FROZEN = (tuple, frozenset, types.MethodType, staticmethod, classmethod, property)
_PLAIN_COLLECTIONS = (set, dict, collections.OrderedDict, collections.defaultdict)
_LRU_CACHE = type(functools.lru_cache(print))


class Search(Bookkeeping):
    """Collects the references to ``old``: in ``slots`` those that can be rebound, in ``stale`` those that cannot."""

    __slots__ = ("deep", "inside", "kept", "new", "old", "parts", "seen", "slots", "stale", "unseen")

    def __init__(self, old: Any, kept: Sequence[Kept] = (), *, deep: bool = True, count: int | None = None) -> None:
        self.old = self.new = old
        self.kept = kept
        self.deep = deep  # false: module globals only
        self.unseen = count  # references not yet found, where their number is known
        self.seen: set[int] = set()
        self.slots: list[Slot] = []
        self.stale: dict[str, None] = {}
        # An immutable holder, such as a tuple, must be rebuilt, and so gets a search of its own.
        self.inside: list[Search] = []  # for the immutable holders of ``old``
        self.parts: list[Search] = []  # for what ``old`` holds, if it is such a holder

    def is_kept(self, holder: object, key: object = None) -> bool:
        name = (id(holder), key if type(key) is str else None)
        return any(id(holder) in kept.holders or name in kept.names for kept in self.kept)

    def all_stale(self) -> list[str]:
        return [*self.stale, *(note for outer in self.inside for note in outer.all_stale())]


def find(searches: Sequence[Search]) -> None:
    """Fills in each search: from module globals, and then from the heap if it is ``deep`` and references remain."""
    find_in_modules(searches)
    level = [search for search in searches if search.deep and search.unseen != 0]
    for search in level:
        if issubclass(type(search.old), type):
            search.seen |= subclasses.inner_references(search.old)
    known = {id(search.old): search for search in level}
    classes = _ClassesByDict()
    for depth in range(_MAX_NESTING):
        next_level: list[Search] = []
        for holder, counts in _referrers(level):
            affected = _affected(holder, _not_yet_seen(holder, counts, known))
            if not affected:
                continue
            if not issubclass(type(holder), _FROZEN) or depth == _MAX_NESTING - 1:
                _add_slots(affected, classes.owner(holder))
                continue
            if id(holder) not in known:
                next_level.append(known.setdefault(id(holder), Search(holder)))
            for search in affected:
                search.inside.append(known[id(holder)])
                known[id(holder)].parts.append(search)
        level = next_level
    for search in searches:
        if search.deep and search.unseen is not None and search.unseen > 0:
            search.stale[f"{search.unseen} in local variables, C code or objects under gc.freeze()"] = None


def find_in_modules(searches: Sequence[Search]) -> None:
    """Searches all module globals in one pass. It reads no attribute, and so triggers no lazy import."""
    wanted = {id(search.old): search for search in searches if search.unseen != 0}
    for module in reversed(list(sys.modules.values())):  # the newest are the likeliest
        if not wanted:
            return
        names = namespace(module) if issubclass(type(module), types.ModuleType) else {}
        if not wanted.keys().isdisjoint(map(id, names.values())):
            counts = collections.Counter(filter(wanted.__contains__, map(id, list(names.values()))))
            affected = _not_yet_seen(names, counts, wanted)
            _add_slots(affected, names)
            for search in affected:
                if search.unseen == 0:
                    del wanted[id(search.old)]


def rebind(searches: Sequence[Search], journal: Journal) -> None:
    """Points the references that each search found at its ``new`` object, and records the writes in ``journal``."""
    queue, queued = list(searches), set()
    for search in queue:
        for outer in search.inside:
            if id(outer) not in queued:
                queued.add(id(outer))
                queue.append(outer)
        search.new = _rebuilt(search)
        if search.new is search.old:
            continue
        if search.deep and issubclass(type(search.old), type):
            subclasses.keep_explicit_super(search.old, journal)
            search.stale |= dict.fromkeys(subclasses.rebase(search.old, search.new, search.is_kept, journal))
        for slot in search.slots:
            if slot.stored() is search.old:
                new = search.new
                if slot.in_class and not search.parts:
                    new = descriptors.bind_like(new, search.old, slot.key)
                try:
                    journal.write(slot, new)
                except (AttributeError, TypeError):
                    search.stale[_describe(slot.owner, search.old)] = None
        search.slots = []


def _not_yet_seen(holder: object, counts: Mapping[int, int], searches: Mapping[int, Search]) -> list[Search]:
    """Returns the searches that have not seen this holder yet, and counts its references as found for them."""
    fresh = [searches[identity] for identity in counts if id(holder) not in searches[identity].seen]
    for search in fresh:
        search.seen.add(id(holder))
        if search.unseen is not None:
            search.unseen -= counts[id(search.old)]
    return fresh


def _affected(holder: object, searches: Sequence[Search]) -> list[Search]:
    # Not inline in find(): there the comprehension would put the holder in a cell, for the next pass to find.
    return [search for search in searches if not search.is_kept(holder) and not _is_harmless(holder, search)]


def _referrers(searches: Sequence[Search]) -> Iterator[tuple[Any, Mapping[int, int]]]:
    """Yields each holder of a searched object, with its number of references to each such object, by id."""
    if not searches:
        return
    wanted = {id(search.old) for search in searches}
    # get_referrers compares every reference in the heap with every argument.
    objects = tuple(search.old for search in searches)
    holders = gc.get_referrers(*objects) if len(objects) <= 64 else gc.get_objects()
    for holder in holders:
        held = [id(item) for item in gc.get_referents(holder) if id(item) in wanted]
        if held and holder is not objects and not issubclass(type(holder), Bookkeeping):
            yield holder, collections.Counter(held)


def _is_harmless(holder: Any, search: Search) -> bool:
    """Says whether a holder never calls the object: a type hint, a cache's key, a C descriptor, or our own frame."""
    kind = type(holder)
    if kind is types.FrameType:
        return str(holder.f_globals.get("__package__")).partition(".")[0] == __name__.partition(".")[0]
    if kind is types.FunctionType:
        return holder.__defaults__ is not search.old
    if kind is _LRU_CACHE:
        return bool(search.parts)
    if kind is types.BuiltinMethodType:
        return holder.__name__ in ("cache_clear", "cache_info")
    hints = (types.GenericAlias, types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType)
    return kind in hints or kind.__module__ == "typing"


def _add_slots(searches: Sequence[Search], holder: Any) -> None:
    found: dict[int, list[Slot]] = {id(search.old): [] for search in searches}
    for slot in _slots_in(holder, found):
        found.get(id(slot.stored()), []).append(slot)
    for search in searches:
        # A tuple that is a key belongs to some cache, which will fill again.
        slots = [slot for slot in found[id(search.old)] if not (search.parts and isinstance(slot, KeySlot))]
        search.slots += (slot for slot in slots if not search.is_kept(slot.owner, slot.key))
        if type(holder) is search.old or not found[id(search.old)]:
            search.stale[_describe(holder, search.old)] = None


def _slots_in(holder: Any, wanted: Container[int]) -> Iterator[Slot]:
    """Yields the slots of a holder that may refer to an object whose id is in ``wanted``."""
    kind = type(holder)

    def keys(items: Iterable[tuple[Any, Any]]) -> list[Any]:
        return [key for key, item in list(items) if id(item) in wanted]

    if issubclass(kind, type):
        yield from (AttributeSlot(holder, name) for name in keys(namespace(holder).items()))
        return
    if issubclass(kind, dict):
        yield from (DictSlot(holder, key) for key in keys(dict.items(holder)))
    if issubclass(kind, (list, collections.deque)):
        # Keeps no (index, item) pairs: for a long list, that would trigger garbage collections.
        yield from (Slot(holder, index) for index, item in enumerate(list(holder)) if id(item) in wanted)
    if kind in _PLAIN_COLLECTIONS:
        yield from (KeySlot(holder, key) for key in list(holder) if id(key) in wanted)
    if issubclass(kind, functools.partial):
        yield from (PartialSlot(holder, 0), PartialSlot(holder, 1))
    elif kind is types.CellType:
        yield MemberSlot(holder, vars(kind)["cell_contents"])
    elif kind is types.FunctionType:
        yield MemberSlot(holder, vars(kind)["__defaults__"])
    else:
        for cls in kind.__mro__:
            fields = (field for field in vars(cls).values() if type(field) is types.MemberDescriptorType)
            yield from (MemberSlot(holder, field) for field in fields)
    # An instance may keep its attributes inline. A dict of its own is found as any other dict is.
    parts = set(map(id, gc.get_referents(holder)))
    if type(attributes := namespace(holder)) is dict and id(attributes) not in parts:
        yield from (DictSlot(attributes, name) for name in keys(attributes.items()))


def _rebuilt(search: Search) -> Any:
    """Returns the search's new object. For an immutable holder, that is a copy with the patched items."""
    if not search.parts or search.new is not search.old:
        return search.new
    changed = {id(part.old): new for part in search.parts if (new := _rebuilt(part)) is not part.old}
    holder, kind = search.old, type(search.old)
    if not changed:
        return holder

    def swapped(*items: Any) -> list[Any]:
        return [changed.get(id(item), item) for item in items]

    if kind in (tuple, frozenset):
        return kind(swapped(*holder))
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return kind._make(swapped(*holder))
    if kind is types.MethodType:
        return kind(*swapped(holder.__func__, holder.__self__))
    if kind in (staticmethod, classmethod):
        return kind(*swapped(holder.__func__))
    if kind is property:
        return kind(*swapped(holder.fget, holder.fset, holder.fdel), holder.__doc__)
    search.stale[_describe(holder, None)] = None
    return holder


def _describe(holder: Any, old: Any) -> str:
    kind = type(holder)
    if kind is old:
        return "objects that were created before the patch"
    if kind is types.FrameType:
        return f"a local variable of {holder.f_code.co_name}()"
    return f"an object of type {kind.__module__}.{kind.__qualname__}"


class _ClassesByDict:
    """Maps a class's ``__dict__`` to the class. Writing to the dict directly would leave the method cache stale."""

    def __init__(self) -> None:
        self._classes: dict[int, type] = {}

    def owner(self, holder: Any) -> Any:
        if type(holder) is not dict or "__doc__" not in holder or "__spec__" in holder:
            return holder
        if not self._classes:
            everything = subclasses.descendants(object)
            self._classes = {id(gc.get_referents(namespace(cls))[0]): cls for cls in everything}
        return self._classes.get(id(holder), holder)
