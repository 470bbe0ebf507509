"""Defines the data model: rules, their targets, settings, and packs (one pack for each rule file)."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Literal, get_args

from autopatch.base.types import Device

Action = Literal["wrap", "replace", "add", "after_import"]
TorchScript = Literal["patched", "either", "stock"]
ACTIONS: tuple[Action, ...] = get_args(Action)
DEVICES: tuple[Device, ...] = get_args(Device)
TABLE_PACK = "mindspeed"  # holds what a script registers through ``autopatch.mindspeed``

Value = bool | int | float | str

_TARGET = re.compile(r"""(?P<path>[^\[\]]+)(?:\[(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)')\])?""")


def is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


@dataclass(frozen=True)
class Target:
    """Names what a rule patches: ``package.module.name`` or ``package.module:name``, with an optional ``["key"]``."""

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
        """Returns every prefix of the path that may be a module, outermost first."""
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


@dataclass(frozen=True)
class Traits:
    """Says how a pack's rules fail, nest and compile. Each field is a key of the rule file's ``[pack]`` table."""

    speed_only: bool = False  # a script gives the same numbers without the rule, so its failure is only a warning
    order: int = 100  # a higher one wraps around a lower one
    context_parallel: bool = False  # on only with --cp above 1
    idempotent: bool = False  # running a wrap twice for one call does no harm
    torchscript: TorchScript = "patched"  # which code torch.jit.script may compile for a wrapped function


@dataclass(frozen=True, eq=False)
class Rule:
    """Describes one patch: its target, its action and code, and its conditions. See docs/writing-a-rule.md."""

    name: str  # pack.id, with one more part for each entry of "targets"
    pack: str
    target: Target
    action: Action
    code: Reference | object  # the object itself when it was registered from Python
    source: str
    folder: str | None = None  # the rule file's folder, from which its code may be imported
    built_in: bool = False
    traits: Traits = Traits()
    requires: Mapping[str, str] = field(default_factory=dict)
    device: tuple[Device, ...] | None = None
    when: Mapping[str, Value] = field(default_factory=dict)
    optional: bool = False
    override: bool = False
    aliases: bool | str = True
    check: bool = False
    # Library code whose behaviour the rule depends on, each with the hashes of the sources that it was tested on.
    relies_on: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    why: str = ""
    finder: Reference | None = None  # built-in rules only: decides which imports get an added package
    warning_if_added: str = ""  # for an ``add`` whose target is expected to exist already
    later_wins: bool = False  # of two such rules that replace one object, the later one is used

    @property
    def code_module(self) -> str | None:
        return self.code.module if isinstance(self.code, Reference) else None

    @property
    def adds_module(self) -> bool:
        is_module = not self.code.attribute if isinstance(self.code, Reference) else isinstance(self.code, ModuleType)
        return self.action == "add" and self.target.key is None and (is_module or len(self.target.parts) == 1)

    @property
    def selectors(self) -> list[str]:
        """Returns the names that select this rule in ``--enable`` or ``--disable``: pack, pack.id and full name."""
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
    traits: Traits
    rules: list[Rule]
    settings: list[Setting]
    values: dict[str, object]  # the file's [settings] table


def conflict(first: Rule, second: Rule) -> str:
    """Describes two rules that replace the same object, and what to do about it."""
    advice = "Disable one" if first.override else "Disable one, or give the one that should win override = true"
    return f"{first} and {second} both replace {second.target.text}. {advice}."
