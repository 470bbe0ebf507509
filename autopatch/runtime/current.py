"""The run that is active in this process. ``run`` is the one global through which everything else is reached."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from autopatch._gate import GATE
from autopatch.base import outcomes
from autopatch.checks.check_log import CheckLog
from autopatch.engine.host import Host
from autopatch.engine.session import Session
from autopatch.hardware import devices
from autopatch.runtime.messages import Messages
from autopatch.table.rules import Rule
from autopatch.table.table import Table


class Run:
    """The rule table, the device and the engine's session of one activation, and what it has said and checked."""

    def __init__(self, table: Table, make_host: Callable[[Run], Host]) -> None:
        self.table = table
        self.device = devices.Choice(table.options.device or "auto")
        self.messages = Messages(table)
        self.checks = CheckLog()
        self.session = Session(make_host(self))

    def forget(self, rules: Iterable[Rule]) -> None:
        """Takes rules out of the table, and their patches back."""
        rules = dict.fromkeys(rules)
        for rule in rules:
            self.table.remove(rule)
        self.session.forget(rules)


run: Run | None = None


def ready() -> Run | None:
    """Returns the run, and starts it first if sitecustomize has put that off until a watched package loads."""
    GATE.ready_listener()
    return run


def begin(new: Run, rules: Iterable[Rule]) -> None:
    """Makes a run the active one. Modules that have loaded already are left to ``Session.catch_up``."""
    global run
    run = new
    new.session.open(rules)


def end() -> None:
    """Undoes the active run's patches, if there is one."""
    global run
    GATE.close()
    ended, run = run, None
    if ended is not None:
        ended.session.ledger.undo()
    outcomes.forget()
