"""Tracks which rules wait for which module, and which modules are still being imported."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from autopatch._gate import GATE
from autopatch.engine import loading
from autopatch.engine.state import RuleState


class Watchlist:
    def __init__(self, receive: Callable[[str], None]) -> None:
        """Takes ``receive``, which is called at the end of an import that began too early to get a hook."""
        self.loads: Counter[str] = Counter()
        self._receive = receive
        self._watchers: defaultdict[str, dict[RuleState, None]] = defaultdict(dict)
        # Modules whose bodies have run, but that the import system counts as unfinished until their rules return.
        self._being_patched: set[str] = set()

    def add(self, name: str, state: RuleState) -> None:
        self._watchers[name][state] = None
        GATE.watched.add(name)

    def remove(self, state: RuleState) -> None:
        for watchers in self._watchers.values():
            watchers.pop(state, None)

    def watchers_of(self, name: str) -> Collection[RuleState]:
        return self._watchers.get(name, ())

    def wait_for(self, name: str, state: RuleState) -> None:
        """Schedules a rule to be tried again once the module ``name`` has loaded."""
        state.awaited = name
        self.add(name, state)
        if self.is_loading(name):
            self.receive_when_done(name)
        elif sys.modules.get(name) is not None:  # another thread has just finished it
            state.look_again()

    def receive_when_done(self, name: str) -> None:
        loading.when_done(name, lambda: self._receive(name))

    @contextmanager
    def patching(self, name: str) -> Iterator[None]:
        """Counts a load of a module, and treats the module as finished while its rules run."""
        self.loads[name] += 1
        self._being_patched.add(name)
        try:
            yield
        finally:
            self._being_patched.discard(name)

    def is_loading(self, name: str) -> bool:
        return name not in self._being_patched and loading.is_running_its_body(name)

    def cannot_finish_now(self, name: str) -> bool:
        """Waits for another thread's import of a module, and says whether it is still unfinished (an import cycle)."""
        if self.is_loading(name):
            with suppress(ImportError):
                __import__(name)
        return self.is_loading(name)
