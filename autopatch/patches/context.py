"""The one door from patches to the runtime: the device, settings, warnings, ``--check`` and undoable assignments."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, MutableMapping
from types import CellType
from typing import Any, NoReturn

from autopatch.base.errors import AutopatchError, Skipped
from autopatch.base.types import Device, Function
from autopatch.hardware import devices, ranks
from autopatch.rebind.slots import AttributeSlot, MemberSlot, Slot
from autopatch.runtime import api, checking, current
from autopatch.table.rules import Rule, Value

adapter = devices.adapter
check_world_size = ranks.check
is_checking = checking.is_on
original = api.original


def _run() -> current.Run:
    assert current.run is not None, "a rule's code runs only while autopatch is active"
    return current.run


def device() -> Device:
    """The device that "cuda" means. Ask while building a patch, not on every call."""
    return _run().device.get()


def setting(name: str) -> Value:
    return _run().table.settings[name]


def chosen_setting(name: str) -> Value | None:
    """None if the user left it at its default."""
    return setting(name) if name in _run().table.options.settings else None


def cp_size() -> int:
    return _run().table.cp


def tower_sizes() -> dict[str, int]:
    """The settings ``cp.NAME``, by NAME. Each divides ``cp_size()``."""
    return dict(_run().table.towers)


def why_off(rule: str) -> str:
    """Says why the user's choices turn the rule of this name off, or returns "" if they do not."""
    return _run().table.why_off(_run().table.rules[rule])


def rules_on(function: Any) -> list[Rule]:
    """Returns the rules that have wrapped or replaced a function, outermost first."""
    rules: dict[Rule, None] = {}

    def collect(layer: Any) -> bool:
        rule = getattr(layer, "_autopatch_rule", None)
        if isinstance(rule, Rule):
            rules[rule] = None
        return False

    inspect.unwrap(function, stop=collect)
    return list(rules)


def note(message: str) -> None:
    """Shown with ``-v``."""
    _run().messages.detail(message)


def skip(reason: str) -> NoReturn:
    """From an ``after_import`` that finds it has nothing to do."""
    raise Skipped(reason)


def refusal(rule: str, cause: str) -> AutopatchError:
    return AutopatchError(f'autopatch: rule "{rule}": {cause}')


def warn(message: str) -> None:
    """Once for each message; an error under ``--strict``."""
    _run().messages.warn(message)


def passes_check(
    rule: str, kernel: Function, original: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any], **how: bool
) -> bool:
    """For a kernel that is not itself a rule's wrap, where ``check = true`` would do. True without ``--check``."""
    return not checking.is_on() or checking.approves(rule, kernel, original, args, kwargs, **how)


def assign(owner: object, name: str, value: Any) -> None:
    """``setattr`` that ``deactivate()`` undoes."""
    _run().session.ledger.journal.write(AttributeSlot(owner, name), value)


def assign_entry(mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
    _run().session.ledger.journal.write(Slot(mapping, key), value)


def assign_cell(cell: CellType, value: Any) -> None:
    _run().session.ledger.journal.write(MemberSlot(cell, vars(CellType)["cell_contents"]), value)
