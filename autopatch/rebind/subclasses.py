"""Updates subclasses and ``super()`` calls when a class is replaced."""

from __future__ import annotations

import gc
import types
from collections.abc import Callable, Iterator

from autopatch.rebind.slots import AttributeSlot, Journal, Slot, namespace


def children(cls: type) -> list[type]:
    return type.__subclasses__(cls)  # cls.__subclasses__() fails for a metaclass


def descendants(cls: type) -> list[type]:
    """Returns the class and all of its direct and indirect subclasses."""
    found, seen = [cls], set()
    for parent in found:
        for child in children(parent):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def methods(cls: type) -> Iterator[types.FunctionType]:
    """Yields the functions in a class's body, including those under decorators."""
    level: list[object] = list(namespace(cls).values())
    for _ in range(6):
        next_level: list[object] = []
        for item in level[:5000]:
            if type(item) is types.FunctionType:
                yield item
                next_level += item.__closure__ or ()
            elif not issubclass(type(item), (type, types.ModuleType)):
                next_level += gc.get_referents(item)
        level = next_level


def inner_references(cls: type) -> set[int]:
    """Returns the ids of what refers to a class by construction: subclasses, MROs, bases and ``super()`` cells."""
    family = descendants(cls)
    parts: list[object] = [*family, *(c.__mro__ for c in family), *(c.__bases__ for c in family)]
    parts += (cell for method in methods(cls) for cell in method.__closure__ or ())
    return set(map(id, parts))


def rebase(old: type, new: object, is_kept: Callable[[object], bool], journal: Journal) -> Iterator[str]:
    """Makes existing subclasses inherit from the new class, and yields a description of each that cannot."""
    for child in children(old):
        if is_kept(child) or child in getattr(new, "__mro__", ()):
            continue
        try:
            bases = tuple(new if base is old else base for base in child.__bases__)
            journal.write(AttributeSlot(child, "__bases__"), bases)
        except TypeError as error:
            yield f"subclass {child.__module__}.{child.__qualname__} ({error})"


def keep_explicit_super(old: type, journal: Journal) -> None:
    """Makes ``super(Old, self)`` in the methods of ``old`` go on meaning the original class.

    It would recurse for ever once the name ``Old`` is rebound to a subclass.
    """
    for method in methods(old):
        code, name = method.__code__, old.__name__
        if "super" in code.co_names and name in code.co_names and method.__globals__.get(name) is old:
            private = f"_autopatch_original_{name}_{id(old):x}"
            journal.write(Slot(method.__globals__, private), old)
            names = tuple(private if item == name else item for item in code.co_names)
            journal.write(AttributeSlot(method, "__code__"), code.replace(co_names=names))
