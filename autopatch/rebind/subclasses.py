"""What must change besides names when a class is replaced."""

from __future__ import annotations

import gc
import types
from collections.abc import Callable, Iterator

from autopatch.rebind.slots import AttributeSlot, Journal, Slot, namespace


def children(cls: type) -> list[type]:
    return type.__subclasses__(cls)  # cls.__subclasses__() fails for a metaclass


def descendants(cls: type) -> list[type]:
    """The class and all that inherit from it."""
    found, seen = [cls], set()
    for parent in found:
        for child in children(parent):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def methods(cls: type) -> Iterator[types.FunctionType]:
    """The functions in a class's body, under whatever decorators."""
    level: list[object] = list(namespace(cls).values())
    for _ in range(6):
        following: list[object] = []
        for item in level[:5000]:
            if type(item) is types.FunctionType:
                yield item
                following += item.__closure__ or ()
            elif not issubclass(type(item), (type, types.ModuleType)):
                following += gc.get_referents(item)
        level = following


def inner_references(cls: type) -> set[int]:
    """Holders that are part of being this class: method resolution orders, and the cell of ``super()``."""
    family = descendants(cls)
    parts: list[object] = [*family, *(c.__mro__ for c in family), *(c.__bases__ for c in family)]
    parts += (cell for method in methods(cls) for cell in method.__closure__ or ())
    return set(map(id, parts))


def rebase(old: type, new: object, is_kept: Callable[[object], bool], journal: Journal) -> Iterator[str]:
    """Moves existing subclasses onto the new class, and names those that cannot move."""
    for child in children(old):
        if is_kept(child) or child in getattr(new, "__mro__", ()):
            continue
        try:
            bases = tuple(new if base is old else base for base in child.__bases__)
            journal.write(AttributeSlot(child, "__bases__"), bases)
        except TypeError as error:
            yield f"subclass {child.__module__}.{child.__qualname__} ({error})"


def keep_explicit_super(old: type, journal: Journal) -> None:
    """``super(Old, self)`` would recurse for ever once the name ``Old`` means a subclass of it."""
    for method in methods(old):
        code, name = method.__code__, old.__name__
        if "super" in code.co_names and name in code.co_names and method.__globals__.get(name) is old:
            private = f"_autopatch_original_{name}_{id(old):x}"
            journal.write(Slot(method.__globals__, private), old)
            names = tuple(private if item == name else item for item in code.co_names)
            journal.write(AttributeSlot(method, "__code__"), code.replace(co_names=names))
