"""Tells which modules are still being imported, and calls back when one of them finishes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from autopatch._gate import GATE
from autopatch.rebind.slots import namespace


def _spec(name: str) -> Any:
    return namespace(sys.modules.get(name)).get("__spec__")


def is_running_its_body(name: str) -> bool:
    return name in GATE.loading or bool(getattr(_spec(name), "_initializing", False))


def when_done(name: str, callback: Callable[[], None]) -> None:
    """Calls ``callback`` at the end of an import that began before the import hook watched the module.

    The import system clears a flag on the module's spec as its last step, and we listen for that.
    """
    spec = _spec(name)
    if name in GATE.loading or spec is None or hasattr(spec, "_autopatch_listens"):
        return
    kind: Any = type(spec)

    def __setattr__(self: Any, attribute: str, value: object) -> None:
        kind.__setattr__(self, attribute, value)
        if attribute == "_initializing" and not value:
            self.__class__ = kind
            if name in sys.modules:  # a failed import has taken it out
                callback()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": __setattr__, "_autopatch_listens": True})
