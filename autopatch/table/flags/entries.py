"""Reads the table of MindSpeed's flags. It is in ``rules/mindspeed``, which start-up does not read."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, Literal, get_args

from autopatch.base import layout
from autopatch.table.flags.command_line import CommandLine

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Kind = Literal["translated", "ignored", "refused"]
Condition = Mapping[str, bool | list[str]]
_TYPES = {"N": int, "X": float, "TEXT": str}


@dataclass(frozen=True)
class Usage:
    """Is a flag as a help text would show it: ``--flag``, ``--flag N``, ``--flag TEXT...`` or ``--flag one|other``."""

    flag: str
    takes: str

    def parse(self, values: Sequence[str]) -> Any:
        """Returns the flag's value, as argparse would. Raises ValueError with what the flag takes."""
        name = self.takes.removesuffix("...")
        if not name:
            if values:
                raise ValueError("no value")
            return True
        is_list = name != self.takes
        wanted = {"N": "whole number", "X": "number", "TEXT": "value"}.get(name)
        wanted = f"one of {name.replace('|', ', ')}" if wanted is None else f"{wanted}s" if is_list else f"one {wanted}"
        if (len(values) != 1 and not is_list) or (name not in _TYPES and values[0] not in name.split("|")):
            raise ValueError(wanted)
        try:
            parsed = [_TYPES.get(name, str)(value) for value in values]
        except ValueError:
            raise ValueError(wanted) from None
        return parsed if is_list else parsed[0]


@dataclass(frozen=True)
class Entry:
    """Says what some flags mean. Entries apply in order, and the first that matches settles a flag of MindSpeed's."""

    kind: Kind
    why: str
    flags: Sequence[str] = ()  # MindSpeed's own, each as a ``Usage``
    megatron: Sequence[str] = ()  # Megatron's flags, to which MindSpeed adds values or gives another meaning
    values: Sequence[str] | None = None  # the entry is only for these, which may hold * and ?
    when: Condition = field(default_factory=dict)  # other flags: present, absent, or with one of some values
    to: str = ""  # flags to add or replace, where {} is the given value
    drop: Sequence[str] = ()  # flags to remove
    set: Mapping[str, Any] = field(default_factory=dict)  # attributes of the parsed arguments, such as our settings
    build: Mapping[str, Any] = field(default_factory=dict)  # ``CommandLine.features``
    code: str = ""  # "module:function" in this package, which changes the command line or raises ``Refused``
    warn: bool = False  # the translation is known to differ from MindSpeed, as ``why`` says

    def usages(self) -> list[Usage]:
        return [Usage(*text.partition(" ")[::2]) for text in self.flags]

    def names(self) -> list[str]:
        return [*(usage.flag for usage in self.usages()), *self.megatron]

    def matches(self, flag: str, line: CommandLine) -> bool:
        conditions = [*self.when.items(), (flag, True if self.values is None else list(self.values))]
        return all(_holds(line.values(name), wanted) for name, wanted in conditions)


def _holds(values: list[str] | None, wanted: bool | list[str]) -> bool:
    if isinstance(wanted, bool):
        return (values is not None) == wanted
    return values is not None and any(fnmatchcase(" ".join(values), pattern) for pattern in wanted)


@cache
def subjects() -> dict[str, list[Entry]]:
    """Returns the entries of each file under its title, in the order in which they apply."""
    folder, found = os.path.join(layout.RULES, "mindspeed"), {}
    for name in sorted(name for name in os.listdir(folder) if name.endswith(".toml")):
        with open(os.path.join(folder, name), "rb") as file:
            data = tomllib.load(file)
        found[data["title"]] = [Entry(**entry) for entry in data["entry"]]
        assert all(entry.kind in get_args(Kind) for entry in found[data["title"]]), name
    return found


def entries() -> list[Entry]:
    return [entry for subject in subjects().values() for entry in subject]


@cache
def usages() -> dict[str, Usage]:
    """Returns every flag that MindSpeed adds. The first entry that names a flag says what values it takes."""
    return {usage.flag: usage for entry in reversed(entries()) for usage in entry.usages()}
