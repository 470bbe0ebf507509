"""What patches may ask of the runtime: the device, settings, warnings, ``--check`` and undoable assignments."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, MutableMapping, Sequence
from types import CellType
from typing import TYPE_CHECKING, Any, NoReturn

from autopatch import _gate
from autopatch.base import process
from autopatch.base.errors import AutopatchError, Skipped
from autopatch.base.types import Device, Function
from autopatch.hardware import devices, ranks
from autopatch.rebind.slots import AttributeSlot, MemberSlot, Slot
from autopatch.runtime import api, checking, current
from autopatch.table.rules import Rule, Value

if TYPE_CHECKING:
    from autopatch.table.flags.reading import Reading

STOOD_IN_FOR = _gate.STOOD_IN_FOR
adapter = devices.adapter
check_world_size = ranks.check
is_checking = checking.is_on
original = api.original


def _run() -> current.Run:
    assert current.run is not None, "a rule's code runs only while autopatch is active"
    return current.run


def device() -> Device:
    """Returns the device that "cuda" is mapped to. Call it while building a patch, not each time the patch runs."""
    return _run().device.get()


def setting(name: str) -> Value:
    return _run().table.settings[name]


def chosen_setting(name: str) -> Value | None:
    """Returns a setting's value if the user gave one, and None if it was left at its default."""
    return setting(name) if name in _run().table.options.settings else None


def cp_size() -> int:
    """Returns the context-parallel size that ``--cp`` gave."""
    return _run().table.cp


def tower_sizes() -> dict[str, int]:
    """Returns the context-parallel size of each sub-model set by ``--set cp.NAME=N``. Each divides ``cp_size()``."""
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


def read_flags(argv: Sequence[str], defined: Mapping[str, Any]) -> Reading:
    """Says what MindSpeed's flags among a program's arguments mean here."""
    from autopatch.table.flags import reading

    return reading.read(argv, defined)


def inform(message: str) -> None:
    """Prints a message from rank 0, unless the user asked for quiet."""
    if _run().table.options.log != "quiet" and not process.rank_in_job():
        process.say(message)


def note(message: str) -> None:
    """Logs a message that is shown only with ``-v``."""
    _run().messages.detail(message)


def skip(reason: str) -> NoReturn:
    """Ends a wrap or an ``after_import`` hook that has nothing to do, and marks its rule as skipped."""
    raise Skipped(reason)


def refusal(rule: str, cause: str) -> AutopatchError:
    """Returns the error to raise when a rule cannot support what the script asks for."""
    return AutopatchError(f'autopatch: rule "{rule}": {cause}')


def warn(message: str) -> None:
    """Prints a warning once for each distinct message. Under ``--strict`` it is an error."""
    _run().messages.warn(message)


def passes_check(
    rule: str, kernel: Function, original: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any], **how: bool
) -> bool:
    """Says whether ``kernel`` may take this call. Under ``--check`` it is compared with ``original`` to decide.

    This is for a kernel that a patch calls. One that is itself a rule's wrap uses ``check = true`` in the rule.
    """
    return not checking.is_on() or checking.approves(rule, kernel, original, args, kwargs, **how)


def assign(owner: object, name: str, value: Any) -> None:
    """Sets an attribute, in a way that ``deactivate()`` undoes."""
    _run().session.ledger.journal.write(AttributeSlot(owner, name), value)


def assign_entry(mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
    """Sets ``mapping[key]``, in a way that ``deactivate()`` undoes."""
    _run().session.ledger.journal.write(Slot(mapping, key), value)


def assign_cell(cell: CellType, value: Any) -> None:
    """Sets a closure's variable, in a way that ``deactivate()`` undoes."""
    _run().session.ledger.journal.write(MemberSlot(cell, vars(CellType)["cell_contents"]), value)
