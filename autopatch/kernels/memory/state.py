"""Gives a recomputation the Python state that forward had, and undoes whatever the recomputation changes in it."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]
_MOST_COPIED = 2**16  # elements of a buffer. Counters and statistics are small, and quantised weights are not.
_MOST_IN_A_LIST = 256  # a longer one is a history, which is only added to


class Part(NamedTuple):
    """One piece of state. ``write`` takes what ``read`` has returned, and may be given that more than once."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]


class Snapshot:
    """A context that can be entered many times, in which all state is as it was when the snapshot was made.

    It covers Python's and NumPy's generators, ``parts``, and the items of ``containers``. The small tensors among those
    items are swapped for copies, so that a counter which is raised in place counts once.
    """

    def __init__(self, containers: Iterable[Container], parts: Iterable[Part] = ()) -> None:
        self._parts = [Part(random.getstate, random.setstate), *parts]
        if numpy := sys.modules.get("numpy.random"):
            self._parts.append(Part(numpy.get_state, numpy.set_state))
        self._containers = [(container, with_copies(container)) for container in containers]
        self._values = [part.read() for part in self._parts]
        self._undo: list[Callable[[], Any]] = []

    def __enter__(self) -> None:
        for part, value in zip(self._parts, self._values, strict=True):
            self._undo.append(partial(part.write, part.read()))
            part.write(value)
        for container, items in self._containers:
            self._undo.append(partial(_refill, container, copy(container)))
            _refill(container, with_copies(items))

    def __exit__(self, *_exception: object) -> None:
        while self._undo:
            self._undo.pop()()


def with_copies(container: Container) -> Container:
    """Returns a shallow copy of a container, with copies of the small tensors in a dict or a list."""
    if isinstance(container, dict):
        return {key: _copy_of(value) for key, value in container.items()}
    is_short_list = isinstance(container, list) and len(container) <= _MOST_IN_A_LIST
    return list(map(_copy_of, container)) if is_short_list else copy(container)


def is_copied(value: Any) -> bool:
    return type(value) is Tensor and not value.requires_grad and value.numel() <= _MOST_COPIED


def _copy_of(value: Any) -> Any:
    if type(value) is Tensor and not value.is_leaf:  # its graph would hold the last snapshot, and that the one before
        return value.detach().requires_grad_()
    return value.clone() if is_copied(value) else value


def _refill(container: Any, items: Any) -> None:
    if not isinstance(container, dict):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
        return
    for key in container.keys() - items.keys():  # never empty it: it may be a Python module's globals
        del container[key]
    for key, value in items.items():
        container[key] = value
