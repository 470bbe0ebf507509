"""What has become of one rule in this process."""

from __future__ import annotations

import threading

from autopatch.engine.counting import Tally
from autopatch.engine.rules import Rule


class RuleState:
    def __init__(self, rule: Rule, order: int) -> None:
        self.rule, self.order = rule, order
        self.status = "waiting"
        self.reason = ""
        self.awaited = rule.target.parts[0]
        self.tally = Tally()
        self.last: object = None  # the module that after_import last saw, or the object that add gave
        self._busy = threading.Lock()
        self._again = False

    def settle(self, status: str, reason: str) -> None:
        self.status, self.reason = status, reason

    def begin(self) -> bool:
        """Claims the rule. It never blocks: the holder may be waiting for an import of this thread's."""
        self._again = True
        if not self._busy.acquire(blocking=False):
            return False
        self._again = False
        return True

    def end(self) -> bool:
        """Releases the rule, and says whether a module that it watches loaded meanwhile."""
        self._busy.release()
        return self._again
