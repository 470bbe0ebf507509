"""Defines slots, each a writable place that holds one object, and the journal that undoes writes to them.

Subclasses of ``Bookkeeping`` keep objects in ``__slots__``, never in closures or containers, so that the search for
references to a patched object can tell autopatch's own from the program's.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

ABSENT: Any = object()
_IMMUTABLE_TYPE = 1 << 8
_module_dict = vars(ModuleType)["__dict__"].__get__


class Bookkeeping:
    """Marks an object whose references are never rebound."""

    __slots__ = ()


def is_c_class(value: Any) -> bool:
    return issubclass(type(value), type) and bool(value.__flags__ & _IMMUTABLE_TYPE)


def namespace(owner: object) -> Any:
    """Returns an object's ``__dict__``, without triggering a lazy module's import or a proxy's forwarding."""
    if issubclass(type(owner), ModuleType):
        return _module_dict(owner)
    if issubclass(type(owner), type):
        return type.__dict__["__dict__"].__get__(owner)
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}


class Slot(Bookkeeping):
    """Refers to an item of a mapping or a list. Writing ``ABSENT`` removes the item."""

    __slots__ = ("key", "owner")

    def __init__(self, owner: Any, key: Any) -> None:
        self.owner, self.key = owner, key

    @property
    def identity(self) -> tuple[type, int, Any]:
        return type(self), id(self.owner), self.key

    @property
    def in_class(self) -> bool:
        return False

    def read(self) -> Any:
        """Returns what a lookup finds here, inherited attributes included, before any method binding."""
        return self.stored()

    def stored(self) -> Any:
        """Returns what the owner itself stores here, or ``ABSENT``. Writing that back undoes a change."""
        if hasattr(self.owner, "keys") and self.key not in self.owner:
            return ABSENT  # asking a defaultdict for the item would create it
        try:
            return self.owner[self.key]
        except LookupError:
            return ABSENT

    def write(self, value: Any) -> None:
        if value is ABSENT:
            del self.owner[self.key]
        else:
            self.owner[self.key] = value


class DictSlot(Slot):
    """Refers to an item of a dict, and bypasses a subclass's ``__getitem__`` and ``__setitem__``."""

    __slots__ = ()

    def stored(self) -> Any:
        return dict.get(self.owner, self.key, ABSENT)

    def write(self, value: Any) -> None:
        dict.__setitem__(self.owner, self.key, value)


class AttributeSlot(Slot):
    __slots__ = ()

    @property
    def in_class(self) -> bool:
        return issubclass(type(self.owner), type)

    def definer(self) -> Any:
        """Returns the first class in the owner's MRO that defines this attribute, or None."""
        return next((cls for cls in self.owner.__mro__ if self.key in namespace(cls)), None)

    def read(self) -> Any:
        holder = self.definer() if self.in_class else self.owner
        if self.key in namespace(holder):
            return namespace(holder)[self.key]
        return getattr(self.owner, self.key, ABSENT)

    def stored(self) -> Any:
        if self.key == "__class__" or hasattr(getattr(type(self.owner), self.key, None), "__set__"):
            return getattr(self.owner, self.key, ABSENT)
        return namespace(self.owner).get(self.key, ABSENT)

    @property
    def in_c_extension(self) -> bool:
        """Says whether this is a C extension class's ``__new__``, ``__str__`` or non-dunder attribute."""
        if not is_c_class(self.owner) or self.key not in namespace(self.owner):
            return False
        is_operator = self.key.startswith("__") and self.key not in ("__new__", "__str__")
        return not is_operator and self.owner.__module__.partition(".")[0] not in sys.stdlib_module_names

    def write(self, value: Any) -> None:
        if value is ABSENT:
            delattr(self.owner, self.key)
        elif self.in_c_extension:
            from autopatch.rebind import c_classes

            c_classes.set_attribute(self.owner, self.key, value)
        else:
            setattr(self.owner, self.key, value)


class MemberSlot(Slot):
    """Refers to a field in ``__slots__`` or in a C struct. The key is the field's descriptor."""

    __slots__ = ()

    def stored(self) -> Any:
        try:
            return self.key.__get__(self.owner)
        except (AttributeError, ValueError):
            return ABSENT

    def write(self, value: Any) -> None:
        self.key.__set__(self.owner, value)


class PartialSlot(Slot):
    """Refers to the function (key 0) or the arguments (key 1) of a ``functools.partial``."""

    __slots__ = ()

    def stored(self) -> Any:
        return (self.owner.func, self.owner.args)[self.key]

    def write(self, value: Any) -> None:
        state = [self.owner.func, self.owner.args, self.owner.keywords, vars(self.owner)]
        state[self.key] = value
        functools.partial.__setstate__(self.owner, tuple(state))  # type: ignore[attr-defined]


class KeySlot(Slot):
    """Refers to a member of a set or a key of a dict. A replaced key keeps its value and its position."""

    __slots__ = ()

    def stored(self) -> Any:
        return self.key if self.key in self.owner else ABSENT

    def write(self, value: Any) -> None:
        if value in self.owner:
            raise TypeError("it holds the new object already")
        if isinstance(self.owner, set):
            self.owner.remove(self.key)
            self.owner.add(value)
        else:
            items = [(value if key is self.key else key, item) for key, item in self.owner.items()]
            self.owner.clear()
            self.owner.update(items)
        self.key = value


class _Change(Bookkeeping):
    __slots__ = ("after", "before", "slot")

    def __init__(self, slot: Slot, before: Any, after: Any) -> None:
        self.slot, self.before, self.after = slot, before, after


class Journal:
    """Records writes to slots, so that ``undo`` can revert them in reverse order."""

    def __init__(self) -> None:
        self._changes: list[_Change] = []

    def write(self, slot: Slot, value: Any) -> None:
        before = slot.stored()
        slot.write(value)
        self._changes.append(_Change(slot, before, slot.stored()))

    @contextmanager
    def watching(self, owner: object) -> Iterator[None]:
        """Records the changes that the ``with`` block makes to the attributes of a module or a class."""
        before = dict(namespace(owner))
        try:
            yield
        finally:
            after = dict(namespace(owner))
            for name in before.keys() | after.keys():
                old, new = before.get(name, ABSENT), after.get(name, ABSENT)
                is_submodule = old is ABSENT and issubclass(type(new), ModuleType)
                if old is not new and not is_submodule:
                    self._changes.append(_Change(AttributeSlot(owner, name), old, new))

    def undo(self) -> None:
        while self._changes:
            change = self._changes.pop()
            # A value that other code has written since then is left in place.
            if change.slot.stored() is change.after:
                with suppress(TypeError, LookupError):  # a registry that cannot delete, say
                    change.slot.write(change.before)
