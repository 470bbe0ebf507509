"""Undoes the changes that a traced run has made to the attributes of modules."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import Any

from torch import nn


def _items(container: dict[Any, Any] | list[Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class Attributes:
    """A shallow snapshot of the attributes of a module and its submodules, and of the dicts and lists among them."""

    def __init__(self, root: nn.Module) -> None:
        self._saved = [
            (module, container, copy(container))
            for module in root.modules()
            for container in (vars(module), *vars(module).values())
            if isinstance(container, dict | list)
        ]

    def restore(self, is_unwanted: Callable[[nn.Module, list[Any]], bool]) -> bool:
        """Restores each changed container for which ``is_unwanted(module, new_items)``. Says if there was one."""
        was_any = False
        for module, container, before in self._saved:
            old, now = _items(before), _items(container)
            if len(old) == len(now) and all(one is other for one, other in zip(old, now, strict=True)):
                continue
            if is_unwanted(module, [item for item in now if not any(item is other for other in old)]):
                was_any = True
                container.clear()
                container.update(before) if isinstance(container, dict) else container.extend(before)
        return was_any
