"""Holds the run that is active in this process, in the global ``run``."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from autopatch._gate import GATE
from autopatch.base import outcomes
from autopatch.checks.check_log import CheckLog
from autopatch.engine.host import Host
from autopatch.engine.session import Session
from autopatch.hardware import devices
from autopatch.runtime import job
from autopatch.runtime.messages import Messages
from autopatch.table.rules import Rule
from autopatch.table.table import Table


class Run:
    """Holds one activation of autopatch: its rule table, device, messages, ``--check`` results and engine session."""

    def __init__(self, table: Table, make_host: Callable[[Run], Host]) -> None:
        self.table = table
        self.device = devices.Choice(table.options.device or "auto")
        self.messages = Messages(table)
        self.checks = CheckLog()
        self.session = Session(make_host(self))

    def forget(self, rules: Iterable[Rule]) -> None:
        """Removes rules from the table, and undoes their patches."""
        rules = dict.fromkeys(rules)
        for rule in rules:
            self.table.remove(rule)
        self.session.forget(rules)


run: Run | None = None


def ready() -> Run | None:
    """Returns the active run or None, and first starts one whose start was deferred to the first patched import."""
    GATE.ready_listener()
    return run


def begin(new: Run, rules: Iterable[Rule]) -> None:
    """Makes a run the active one. Modules that have loaded already stay unpatched until ``Session.catch_up``."""
    global run
    run = new
    job.join(new.table)
    new.session.open(rules)


def end() -> None:
    """Undoes the active run's patches, if there is one."""
    global run
    GATE.close()
    ended, run = run, None
    if ended is not None:
        ended.session.ledger.undo()
    outcomes.forget()
