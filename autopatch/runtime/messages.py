"""Prints autopatch's start-up line, warnings and verbose messages to stderr."""

from __future__ import annotations

import os
from collections import Counter, defaultdict

from autopatch.base import process, versions
from autopatch.base.errors import StrictError
from autopatch.base.types import Requested
from autopatch.checks.check_log import CheckLog
from autopatch.table.rules import Rule
from autopatch.table.table import Table


class Messages:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.warnings: dict[str, None] = {}

    def announce(self, device: Requested) -> None:
        """Prints the start-up line, once for the whole job, from rank 0."""
        if os.environ.get(process.ANNOUNCED_VARIABLE) or process.is_launcher() or process.is_worker():
            return
        if process.rank_in_job() or self._table.options.log == "quiet":
            return
        os.environ[process.ANNOUNCED_VARIABLE] = "1"
        table = self._table
        on = [rule for rule in table.rules.values() if not table.why_off(rule) and not table.why_not_on(device, rule)]
        off = _packs_for_other_versions(on)
        on = [rule for rule in on if rule.pack not in off]
        own = sum(not rule.built_in for rule in on)
        rules = f"{len(on)} rule{'s' * (len(on) != 1)} on" + f" ({own} of your own)" * bool(own)
        line = f"device {device}, {rules}" + f", each sequence over {table.cp} ranks" * (table.cp > 1)
        process.say("; ".join([line, *(f"{pack} is off: it {reason}" for pack, reason in off.items())]))

    def detail(self, message: str) -> None:
        if self._table.options.log == "verbose" and not process.rank_in_job():
            process.say(message)

    def warn(self, message: str) -> None:
        is_new = message not in self.warnings
        self.warnings[message] = None
        if self._table.options.strict:
            raise StrictError(f"{message}\n  --strict makes this warning an error.")
        if is_new and process.is_first_to_say(message):
            process.say(f"warning: {message}" + f" (rank {process.rank_in_job()})" * bool(process.rank_in_job()))

    def summarise(self, checks: CheckLog) -> None:
        if (lines := checks.summary()) and not process.rank_in_job():
            from autopatch.base import machine

            process.say("\n  ".join([f"--check, with {machine.describe(machine.installed())}:", *lines]))

    def warn_at_exit(self, message: str) -> None:
        try:
            self.warn(message)
        except StrictError as error:
            process.say(str(error))


def _packs_for_other_versions(rules: list[Rule]) -> dict[str, str]:
    """Returns the packs in which no rule accepts the installed versions, each with its most common reason."""
    unconditional = {rule.pack for rule in rules if not rule.requires}  # spares reading versions, which is slow
    reasons: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for rule in rules:
        if rule.pack not in unconditional and "" not in reasons[rule.pack]:
            reasons[rule.pack][versions.unmet(rule.requires)] += 1
    return {pack: counts.most_common(1)[0][0] for pack, counts in reasons.items() if "" not in counts}
