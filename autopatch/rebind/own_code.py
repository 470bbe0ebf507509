"""Finds the references that a patch's own code holds. They are not rebound, since the patch must call the original."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Callable, Iterable, Iterator

from autopatch.rebind.slots import Bookkeeping, namespace

_MAX_DEPTH = 8
_MAX_OBJECTS = 5000  # a rule's code may well refer to a whole model


class Kept:
    """Lists the references that must not be rebound: whole objects by id, and single names by (namespace id, name)."""

    def __init__(self) -> None:
        self.holders: set[int] = set()
        self.names: set[tuple[int, object]] = set()


def own_code(root: object, home: str | None, library: str, shared: set[int]) -> Kept:
    """Returns all that ``root`` can reach without entering the package ``library`` or the objects in ``shared``.

    ``shared`` holds ids. ``home`` is the module with the patch's code, and all of its globals are included.
    """
    kept = Kept()
    module = sys.modules.get(home or "")
    if module is not None and id(namespace(module)) not in shared:
        kept.holders.add(id(namespace(module)))
    homes = {home, getattr(root, "__module__", None)}

    def is_ours(name: object) -> bool:
        package = str(name).partition(".")[0]
        return name in homes or (package not in (library, "autopatch") and package not in sys.stdlib_module_names)

    level, seen = [root], set()
    for _ in range(_MAX_DEPTH):
        next_level: list[object] = []
        for item in level[:_MAX_OBJECTS]:
            kind = type(item)
            if id(item) in seen or (id(item) in shared and item is not root):
                continue
            seen.add(id(item))
            if isinstance(item, types.FunctionType) and kind is types.FunctionType:
                if item is root or hasattr(item, "_autopatch_rule") or is_ours(item.__globals__.get("__name__")):
                    next_level += [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
                    next_level += _globals_used(item, kept, is_ours)
                    kept.holders.add(id(item))
            elif issubclass(kind, type):
                if is_ours(namespace(item).get("__module__", "builtins")):
                    kept.holders.add(id(item))
                    next_level += namespace(item).values()
            elif not issubclass(kind, (types.ModuleType, types.FrameType, Bookkeeping)):
                kept.holders.add(id(item))
                next_level += (part for part in gc.get_referents(item) if gc.is_tracked(part))
        level = next_level
    return kept


def _globals_used(function: types.FunctionType, kept: Kept, is_ours: Callable[[object], bool]) -> Iterator[object]:
    names = set(_names(function.__code__))
    for name in names:
        kept.names.add((id(function.__globals__), name))
        value = function.__globals__.get(name)
        if not issubclass(type(value), types.ModuleType):
            yield value
        elif is_ours(namespace(value).get("__name__")):
            attributes = namespace(value)
            kept.names.update((id(attributes), attribute) for attribute in names)
            yield from (attributes[attribute] for attribute in names if attribute in attributes)


def _names(code: types.CodeType) -> Iterable[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
