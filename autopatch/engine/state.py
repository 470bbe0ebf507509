"""What has become of one rule in this process."""

from __future__ import annotations

from _thread import get_ident

from autopatch.base.types import Status
from autopatch.engine.counting import Tally
from autopatch.engine.reliance import Comparison
from autopatch.table.rules import Rule


class RuleState:
    def __init__(self, rule: Rule, order: tuple[int, int]) -> None:
        self.rule, self.order = rule, order  # its pack's order, then its place in the table
        self.status: Status = "waiting"
        self.reason = ""
        self.awaited = rule.target.parts[0]
        self.tally = Tally()
        self.reliance: dict[str, Comparison] = {}
        self.added: object = None  # what an ``add`` rule gave
        self.loads_seen: dict[object, object] = {}  # the loads of its module that ``after_import`` has run for
        # The threads that are deciding this rule now, each with whether it must look again afterwards.
        self._deciding: dict[int, bool] = {}

    def settle(self, status: Status, reason: str) -> None:
        self.status, self.reason = status, reason

    def begin(self) -> bool:
        """False if this thread is deciding the rule already, and its code has imported a watched module.

        Threads do not wait for each other here, nor leave the rule to each other: one that did would go
        on with an unpatched module. The ledger lets only the first of them install it.
        """
        is_nested = get_ident() in self._deciding
        self._deciding[get_ident()] = is_nested
        return not is_nested

    def look_again(self) -> None:
        if get_ident() in self._deciding:
            self._deciding[get_ident()] = True

    def end(self) -> bool:
        """Whether a module that the rule watches has loaded meanwhile."""
        return self._deciding.pop(get_ident())
