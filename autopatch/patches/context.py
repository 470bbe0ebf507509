"""What a patch may ask of the running session."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from autopatch._gate import GATE
from autopatch.engine.slots import AttributeSlot

if TYPE_CHECKING:
    from autopatch.engine.rules import Value
    from autopatch.engine.session import Session


def _session() -> Session:
    assert GATE.session is not None, "a rule's code runs only while autopatch is active"
    return GATE.session


def device() -> str:
    """The device that "cuda" means. Ask while building a patch, not on every call."""
    return _session().device.get()


def setting(name: str) -> Value:
    return _session().table.settings[name]


def warn(message: str) -> None:
    """Once for each message; an error under ``--strict``."""
    _session().messages.warn(message)


def assign(owner: object, name: str, value: Any) -> None:
    """``setattr`` that ``deactivate()`` undoes."""
    _session().ledger.journal.write(AttributeSlot(owner, name), value)
