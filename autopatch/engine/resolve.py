"""Follows a target's path through the modules that have loaded. It imports nothing."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from autopatch._gate import GATE, WouldImport
from autopatch.base.errors import Missing, Wait, nearest
from autopatch.rebind.slots import ABSENT, AttributeSlot, Slot, namespace
from autopatch.table.rules import Target


class Resolver:
    """Looks up targets. It raises ``Wait`` for a module that has not loaded yet, and ``Missing`` for a wrong name."""

    def __init__(self, is_loading: Callable[[str], bool], running: Mapping[str, Any] | None = None) -> None:
        self._is_loading = is_loading
        self._running = running or {}  # modules that run as __main__, by their real names

    def module(self, target: Target) -> Any:
        return self._walk(target, target.parts, len(target.parts))[0]

    def slot(self, target: Target, *, must_exist: bool = True) -> Slot:
        if target.key is not None:
            registry, name = self._walk(target, target.parts, target.module_length)
            if not hasattr(registry, "__setitem__") or not hasattr(registry, "keys"):
                raise Missing(f"{name} is a {type(registry).__name__}, not a registry.")
            if must_exist and target.key not in registry:
                raise Missing(f'{name} has no entry "{target.key}".', partial(nearest, target.key, registry.keys()))
            return Slot(registry, target.key)

        *path, attribute = target.parts
        owner, name = self._walk(target, path, target.module_length)
        if must_exist and self.peek(owner, attribute) is ABSENT:
            if self.is_submodule(owner, attribute):
                raise Missing(f'{target.path} is a module. Name something in it, or use "after_import".')
            raise _no_attribute(owner, name, attribute)
        return AttributeSlot(owner, attribute)

    def peek(self, owner: Any, attribute: str) -> Any:
        """Reads an attribute without importing. If a lazy module would import one for it, raises ``Wait`` for that."""
        was_barred = get_ident() in GATE.threads_barred_from_importing
        GATE.threads_barred_from_importing.add(get_ident())
        try:
            return AttributeSlot(owner, attribute).read()
        except WouldImport as wanted:
            raise Wait(wanted.args[0]) from None
        except ImportError as error:
            raise Missing(f'"{attribute}" cannot be loaded: {error}') from None
        finally:
            if not was_barred:
                GATE.threads_barred_from_importing.discard(get_ident())

    def _loaded(self, name: str) -> Any:
        if name in self._running:
            return self._running[name]
        if sys.modules.get(name) is None or self._is_loading(name):
            raise Wait(name)
        return sys.modules[name]

    def _walk(self, target: Target, parts: Any, module_length: int | None) -> tuple[Any, str]:
        # Start at the deepest loaded module, so that it can be patched while its package is still importing.
        names = target.possible_modules()[: len(parts)]
        depth = max((n for n, name in enumerate(names) if name in sys.modules or name in self._running), default=0)
        name = names[depth]
        owner = self._loaded(name)
        for index in range(depth + 1, len(parts)):
            part, must_be_module = parts[index], index < (module_length or 0)
            may_be_module = must_be_module or (module_length is None and part not in namespace(owner))
            if may_be_module and self.is_submodule(owner, part):
                found = self._loaded(f"{owner.__name__}.{part}")
            else:
                found = self.peek(owner, part)
            if found is ABSENT or (must_be_module and not isinstance(found, ModuleType)):
                raise _no_attribute(owner, name, part, "module" if must_be_module else "module or attribute")
            owner, name = found, f"{name}.{part}"
        return owner, name

    def is_submodule(self, owner: Any, part: str) -> bool:
        path = namespace(owner).get("__path__") if issubclass(type(owner), ModuleType) else None
        try:
            return path is not None and GATE.find_unhooked(f"{owner.__name__}.{part}", path) is not None
        except ModuleNotFoundError:  # the finders of MindSpore's torch adapters raise this instead of returning None
            return False


def _no_attribute(owner: Any, name: str, attribute: str, kind: str = "attribute") -> Missing:
    def hint() -> str:
        import pkgutil

        names = [item for item in dir(owner) if not item.startswith("__") or attribute.startswith("__")]
        names += (module.name for module in pkgutil.iter_modules(namespace(owner).get("__path__") or []))
        return nearest(attribute, names)

    return Missing(f'{name} has no {kind} "{attribute}".', hint)
