"""Tracks the status of one rule in this process."""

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
        # The threads that are trying this rule now, each with whether it must try again afterwards.
        self._trying: dict[int, bool] = {}

    def settle(self, status: Status, reason: str) -> None:
        self.status, self.reason = status, reason

    def begin(self) -> bool:
        """Marks this thread as trying the rule. Returns False if it already is: the rule's code imported a module.

        Each thread tries the rule for itself, since one that left it to another would go on with an unpatched module.
        Only the first to finish installs the patch.
        """
        is_nested = get_ident() in self._trying
        self._trying[get_ident()] = is_nested
        return not is_nested

    def look_again(self) -> None:
        if get_ident() in self._trying:
            self._trying[get_ident()] = True

    def end(self) -> bool:
        """Ends this thread's try, and says whether to try again because a watched module has loaded meanwhile."""
        return self._trying.pop(get_ident())
