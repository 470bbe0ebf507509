"""Undoes the changes that a traced run has made to the attributes of modules, and to the script's variables."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from autopatch.parallel.dependence import reach

_DEPTH, _MAX_ITEMS = 4, 256  # how far from a function to look for containers, and the longest one to look into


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


def _contents(container: Any) -> dict[Any, Any]:
    if not isinstance(container, CellType):
        return dict(container if isinstance(container, dict) else enumerate(container))
    with suppress(ValueError):  # an empty cell
        return {0: container.cell_contents}
    return {}


class Variables:
    """A shallow snapshot of where foreign code may store a tensor: its globals and closures, and what they hold."""

    def __init__(self, code: Iterable[Any], modules: Iterable[nn.Module]) -> None:
        functions = [item for item in code if isinstance(item, FunctionType)]
        found: dict[int, Any] = {id(x): x for one in functions for x in (one.__globals__, *(one.__closure__ or ()))}
        values = [*modules, *code, *(value for function in functions for value in reach.named_by(function))]
        for _ in range(_DEPTH):
            held = (x if isinstance(x, dict | list | deque) else _attributes(x) for x in values)
            new = {id(x): x for x in held if x is not None and id(x) not in found}
            found.update(new)
            values = [item for x in new.values() if len(x) <= _MAX_ITEMS for item in _contents(x).values()]
        self._saved = [(container, _contents(container)) for container in found.values()]

    def restore(self, is_traced: Callable[[Tensor], bool]) -> bool:
        """Takes the run's tensors out of the containers, and puts back what they replaced. Says if there was one."""
        was_any = False
        for container, before in self._saved:
            changed = {key: item for key, item in _contents(container).items() if before.get(key) is not item}
            for key, item in changed.items():
                if any(isinstance(leaf, Tensor) and is_traced(leaf) for leaf in tree_leaves(item)):
                    _put_back(container, before, key)
                    was_any = True
        return was_any


def _attributes(value: Any) -> dict[str, Any] | None:
    attributes = None if isinstance(value, ModuleType | Tensor) else getattr(value, "__dict__", None)
    return dict(attributes) if attributes is not None and isinstance(value, type) else attributes


def _put_back(container: Any, before: dict[Any, Any], key: Any) -> None:
    if isinstance(container, CellType):
        container.cell_contents = before.get(0)
    elif not isinstance(container, dict):
        container.clear()
        container.extend(before.values())
    elif key in before:
        container[key] = before[key]
    else:
        del container[key]
