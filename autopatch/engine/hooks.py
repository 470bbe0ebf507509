"""Registers a wrapt post-import hook for each module that rules patch, which passes the module on to the engine.

wrapt's hooks fire once, so one is registered for each load, before the module's body runs. That covers retries too.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

import wrapt

from autopatch._gate import GATE


class Hooks:
    def __init__(self, receive: Callable[[str], None]) -> None:
        self._receive = receive
        self._registered: set[str] = set()
        self._fired: set[str] = set()

    def register(self, name: str) -> None:
        """Registers the hook for a module that is about to load."""

        def hook(_module: ModuleType) -> None:
            self._registered.discard(name)
            self._fired.add(name)
            GATE.loading.discard(name)  # if another tool hooks it too, wrapt's loader may fire this inside ours
            self._receive(name)

        self._fired.discard(name)
        if name in sys.modules or name in self._registered:  # wrapt would call it at once, or has one from a retry
            return
        self._registered.add(name)
        wrapt.register_post_import_hook(hook, name)
        # Ours goes first, or a rule that replaces a function would drop what another tool had wrapped around it.
        with suppress(KeyError):
            vars(sys.modules["wrapt.importer"])["_post_import_hooks"][name].sort(key=lambda other: other is not hook)

    def notify(self, name: str, module: ModuleType) -> None:
        """Lets wrapt deliver a module whose body has run, to our hook and to other tools'."""
        try:
            if name in self._registered:
                wrapt.notify_module_loaded(module)
            if name not in self._fired:  # wrapt misses a reload, and a module that has changed its own name
                self._receive(name)
        finally:
            self._fired.discard(name)
