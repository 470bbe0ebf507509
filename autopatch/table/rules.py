"""What a rule, its target and a setting are."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType

ACTIONS = ("wrap", "replace", "add", "after_import")
DEVICES = ("npu", "cuda", "cpu", "mindspore")  # the last chooses the hardware itself
TABLE_PACK = "mindspeed"  # holds what a script registers through ``autopatch.mindspeed``
PACK_FAMILIES = ("device", "megatron", "kernels", "context-parallel", "compat")

Value = bool | int | float | str

_TARGET = re.compile(r"""(?P<path>[^\[\]]+)(?:\[(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)')\])?""")


def is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


@dataclass(frozen=True)
class Target:
    text: str
    parts: tuple[str, ...]
    key: str | None
    # How many parts name the module. Without a colon, only the installed library can tell.
    module_length: int | None

    @classmethod
    def parse(cls, text: str) -> Target:
        match = _TARGET.fullmatch(text)
        module, colon, attribute = match["path"].partition(":") if match else ("", "", "")
        if not match or not is_dotted(module) or (colon and not is_dotted(attribute)):
            raise ValueError(
                f"{text!r} is not a target. Write package.module.name or package.module:name, "
                'and end it in ["key"] for an entry of a registry.'
            )
        parts = tuple(match["path"].replace(":", ".").split("."))
        key = match["single"] if match["double"] is None else match["double"]
        return cls(text, parts, key, module.count(".") + 1 if colon else None)

    @property
    def path(self) -> str:
        return ".".join(self.parts)

    def possible_modules(self) -> list[str]:
        """Every leading part of the path that may turn out to be a module, outermost first."""
        return [".".join(self.parts[:n]) for n in range(1, (self.module_length or len(self.parts)) + 1)]


@dataclass(frozen=True)
class Reference:
    """Names a rule's code, which is imported only when the target loads."""

    module: str
    attribute: str  # empty for the module itself

    @classmethod
    def parse(cls, text: str) -> Reference:
        module, colon, attribute = text.partition(":")
        if not is_dotted(module) or (colon and not is_dotted(attribute)):
            raise ValueError(f'{text!r} does not name code. Write "module:name".')
        return cls(module, attribute)

    def __str__(self) -> str:
        return f"{self.module}:{self.attribute}" if self.attribute else self.module


@dataclass(frozen=True, eq=False)
class Rule:
    name: str  # pack.id, with one more part for each entry of "targets"
    pack: str
    target: Target
    action: str
    code: Reference | object  # the object itself when it was registered from Python
    source: str
    folder: str | None = None  # where its code may lie
    built_in: bool = False
    requires: Mapping[str, str] = field(default_factory=dict)
    device: tuple[str, ...] | None = None
    when: Mapping[str, Value] = field(default_factory=dict)
    optional: bool = False
    override: bool = False
    aliases: bool | str = True
    check: bool = False
    # Upstream's code whose way of working the rule counts on, each with the fingerprints that it was tested on.
    relies_on: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    why: str = ""
    warning_if_added: str = ""  # a warning for an ``add`` that should have found its target there

    @property
    def family(self) -> str | None:
        """The kind of built-in pack that the rule is in; a user's rule has none, whatever its name."""
        return next((word for word in PACK_FAMILIES if self.built_in and self.pack.startswith(word)), None)

    @property
    def speed_only(self) -> bool:
        """A script gives the same numbers without it, so its failure need not stop the run."""
        return self.family == "kernels"

    @property
    def code_module(self) -> str | None:
        return self.code.module if isinstance(self.code, Reference) else None

    @property
    def adds_module(self) -> bool:
        is_module = not self.code.attribute if isinstance(self.code, Reference) else isinstance(self.code, ModuleType)
        return self.action == "add" and self.target.key is None and (is_module or len(self.target.parts) == 1)

    @property
    def selectors(self) -> list[str]:
        """The names that choose this rule, widest first: its pack, its id, its full name."""
        parts = self.name.split(".")
        return [".".join(parts[: n + 1]) for n in range(len(parts))]

    def __str__(self) -> str:
        return f'rule "{self.name}" ({self.source})'


@dataclass(frozen=True)
class Setting:
    name: str
    default: Value
    why: str
    source: str


@dataclass(frozen=True)
class Pack:
    name: str
    summary: str
    source: str
    rules: list[Rule]
    settings: list[Setting]
    values: dict[str, object]  # the file's [settings] table
