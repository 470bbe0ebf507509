"""Parses and merges options. The command line overrides the environment, which overrides a file's ``[settings]``."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import cast

from autopatch.base.errors import UsageError, nearest
from autopatch.base.types import Requested
from autopatch.table.rules import DEVICES

_CHOICES = {"device": ("auto", *DEVICES), "log": ("quiet", "normal", "verbose")}
_BOOLEANS = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}
# The options that a rule file's [settings] may hold, and their types.
FILE_OPTIONS = {
    "device": str, "enable": list, "disable": list, "cp": int, "report": str, "strict": bool, "check": bool, "log": str,
}  # fmt: skip


def switched_off() -> bool:
    """Says whether ``AUTOPATCH=0`` turns autopatch off."""
    return _BOOLEANS.get(os.environ.get("AUTOPATCH", "").lower()) is False


def parse_bool(text: str) -> bool:
    if text.strip().lower() not in _BOOLEANS:
        raise ValueError(f"{text!r} is not true or false (1 or 0).")
    return _BOOLEANS[text.strip().lower()]


def parse_size(text: str | None, origin: str, unit: str = "ranks") -> int | None:
    if text is not None and not (text.strip().isascii() and text.strip().isdecimal() and int(text)):
        raise UsageError(f"{origin} takes a number of {unit}, 1 or more, not {text!r}.")
    return None if text is None else int(text)


def parse_assignments(items: Iterable[str], origin: str) -> dict[str, object]:
    values: dict[str, object] = {}
    for item in items:
        key, equals, value = item.partition("=")
        if not equals or not key.strip():
            raise UsageError(f"{origin} takes KEY=VALUE, not {item!r}.")
        values[key.strip()] = value
    return values


def _split_settings(text: str) -> list[str]:
    """Splits ``AUTOPATCH_SET`` at each unescaped comma before a "key=", so that a value may itself be a list."""
    items = re.findall(r"(?s)(?:\\[,\\]|,(?!\s*[\w.-]+=)|[^,])+", text) if text.strip() else []
    return [re.sub(r"\\([,\\])", r"\1", item) for item in items]


def split_names(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for item in items for name in re.split(r"[,\s]+", item) if name)


@dataclass(frozen=True)
class Options:
    """Holds the options from one source. ``None`` leaves an option to a source of lower priority."""

    device: Requested | None = None
    rules: tuple[str, ...] | None = None
    enable: tuple[str, ...] | None = None
    disable: tuple[str, ...] | None = None
    cp: int | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    report: str | None = None
    strict: bool | None = None
    check: bool | None = None
    log: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                raise UsageError(f'unknown {name} "{value}".{nearest(str(value), choices)}')
        if self.cp is not None and (type(self.cp) is not int or self.cp < 1):
            raise UsageError(f"cp takes a number of ranks, 1 or more, not {self.cp!r}.")

    @classmethod
    def from_environment(cls) -> Options:
        def read(name: str) -> str | None:
            return os.environ.get(f"AUTOPATCH_{name}", "").strip() or None

        def switch(name: str) -> bool | None:
            try:
                return parse_bool(text) if (text := read(name)) else None
            except ValueError as error:
                raise UsageError(f"AUTOPATCH_{name}: {error}") from None

        rules, enable, disable = map(read, ("RULES", "ENABLE", "DISABLE"))
        return cls(
            device=cast(Requested | None, read("DEVICE")),
            rules=tuple(filter(None, rules.split(os.pathsep))) if rules else None,
            enable=split_names([enable]) if enable else None,
            disable=split_names([disable]) if disable else None,
            cp=parse_size(read("CP"), "AUTOPATCH_CP"),
            settings=parse_assignments(_split_settings(os.environ.get("AUTOPATCH_SET", "")), "AUTOPATCH_SET"),
            report=read("REPORT"),
            strict=switch("STRICT"),
            check=switch("CHECK"),
            log=read("LOG"),
        ).with_absolute_paths()

    def with_absolute_paths(self, folder: str = "") -> Options:
        """Returns a copy whose paths are absolute, and so survive a change of working directory."""

        def absolute(path: str) -> str:
            return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))

        return replace(
            self,
            rules=None if self.rules is None else tuple(dict.fromkeys(map(absolute, self.rules))),
            report=absolute(self.report) if self.report else None,
        )

    def over(self, lower: Options) -> Options:
        """Returns these options merged with ``lower``, which fills in those that are unset."""
        given = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}
        given["settings"] = {**lower.settings, **self.settings}
        # Enabling a name cancels its disabling in ``lower``. The reverse needs no code, as disabling wins a tie.
        if self.enable and self.disable is None and lower.disable:
            given["disable"] = tuple(name for name in lower.disable if name not in self.enable)
        return replace(lower, **given)

    def as_environment(self) -> dict[str, str]:
        for path in self.rules or ():
            if os.pathsep in path:
                raise UsageError(f'{path}: the path of a rule file cannot hold "{os.pathsep}".')
        assignments = (re.sub(r"([,\\])", r"\\\1", f"{key}={value}") for key, value in self.settings.items())
        variables = {
            "DEVICE": self.device,
            "RULES": None if self.rules is None else os.pathsep.join(self.rules),
            "ENABLE": None if self.enable is None else ",".join(self.enable),
            "DISABLE": None if self.disable is None else ",".join(self.disable),
            "CP": None if self.cp is None else str(self.cp),
            "SET": ",".join(assignments) or None,
            "REPORT": self.report,
            "STRICT": None if self.strict is None else str(int(self.strict)),
            "CHECK": None if self.check is None else str(int(self.check)),
            "LOG": self.log,
        }
        return {f"AUTOPATCH_{name}": value for name, value in variables.items() if value is not None}
