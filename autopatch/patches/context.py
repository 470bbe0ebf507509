"""What a patch may ask of the running session."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from types import CellType
from typing import TYPE_CHECKING, Any, NoReturn

from autopatch._gate import GATE
from autopatch.base.errors import AutopatchError, Skipped
from autopatch.engine.counting import is_checking
from autopatch.rebind.slots import AttributeSlot, MemberSlot, Slot

if TYPE_CHECKING:
    from autopatch.engine.session import Session
    from autopatch.patches.arguments import Function
    from autopatch.table.rules import Value


def _session() -> Session:
    assert GATE.session is not None, "a rule's code runs only while autopatch is active"
    return GATE.session


def device() -> str:
    """The device that "cuda" means. Ask while building a patch, not on every call."""
    return _session().device.get()


def setting(name: str) -> Value:
    return _session().table.settings[name]


def chosen_setting(name: str) -> Value | None:
    """None if the user left it at its default."""
    return setting(name) if name in _session().table.options.settings else None


def cp_size() -> int:
    return _session().table.cp


def tower_sizes() -> dict[str, int]:
    """The settings ``cp.NAME``, by NAME. Each divides ``cp_size()``."""
    return dict(_session().table.towers)


def note(message: str) -> None:
    """Shown with ``-v``."""
    _session().messages.detail(message)


def skip(reason: str) -> NoReturn:
    """From an ``after_import`` that finds it has nothing to do."""
    raise Skipped(reason)


def refusal(rule: str, cause: str) -> AutopatchError:
    return AutopatchError(f'autopatch: rule "{rule}": {cause}')


def warn(message: str) -> None:
    """Once for each message; an error under ``--strict``."""
    _session().messages.warn(message)


def passes_check(
    rule: str, kernel: Function, original: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any], **how: bool
) -> bool:
    """For a kernel that is not itself a rule's wrap, where ``check = true`` would do. True without ``--check``."""
    if not is_checking():
        return True
    from autopatch.checks.calls import approves

    return approves(rule, kernel, original, args, kwargs, **how)


def assign(owner: object, name: str, value: Any) -> None:
    """``setattr`` that ``deactivate()`` undoes."""
    _session().ledger.journal.write(AttributeSlot(owner, name), value)


def assign_entry(mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
    _session().ledger.journal.write(Slot(mapping, key), value)


def assign_cell(cell: CellType, value: Any) -> None:
    _session().ledger.journal.write(MemberSlot(cell, vars(CellType)["cell_contents"]), value)
