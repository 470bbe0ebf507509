"""Builds the rule table from the built-in packs and the user's, and decides which rules the options turn on."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from autopatch.base import layout
from autopatch.base.errors import UsageError, nearest
from autopatch.base.types import Requested
from autopatch.table.options import FILE_OPTIONS, Options, parse_bool, split_names
from autopatch.table.rule_files import located, read_pack
from autopatch.table.rules import TABLE_PACK, Pack, Rule, Setting, Value, conflict

_TOWER_PREFIX = "cp."  # cp.NAME sets the context-parallel size of one tower of a model, such as its vision encoder
# For compatibility, --enable and --disable accept these names even if no pack has them.
_ACCEPTED_NAMES = ("device", "megatron", "kernels", "context-parallel", "compat")


class Table:
    """Holds all rules, settings and options. ``chosen`` is the options without those that rule files set."""

    def __init__(self, chosen: Options, registered: Sequence[Rule] = ()) -> None:
        self.chosen = chosen
        self.packs = _built_in_packs() + [read_pack(path) for path in chosen.rules or ()]
        self.declared = _declared_settings(self.packs)
        from_files = Options()
        for pack in self.packs:
            with located(f"{pack.source}: [settings]"):
                from_files = self._file_options(pack).over(from_files)
        self.options = chosen.over(from_files)
        self.settings = {name: setting.default for name, setting in self.declared.items()}
        for name, value in self.options.settings.items():
            self.settings[name] = self._setting_value(name, value, from_text=True)
        self.cp = self.options.cp or 1
        self.towers = self._tower_sizes()
        self._check_ring()

        self.rules: dict[str, Rule] = {}
        self._certain_replacements: dict[object, Rule] = {}
        for rule in [*(rule for pack in self.packs for rule in pack.rules), *registered]:
            self.add(rule)
        for pack in self.packs:
            with located(f"{pack.source}: [settings]"):
                self._check_selectors(self._file_options(pack))
        self._check_selectors(chosen)

    def add(self, rule: Rule) -> None:
        if rule.name in self.rules:
            raise UsageError(f"{rule}: duplicate id: {self.rules[rule.name].source} has a rule of that name too.")
        with located(f'{rule}: "when"'):
            for name, value in rule.when.items():
                self._setting_value(name, value, from_text=False)
        # A conflict that depends on the device or on versions shows only when the target loads.
        certain = rule.device is None and not rule.requires and not self.why_off(rule)
        if rule.action == "replace" and certain and not rule.override:
            other = self._certain_replacements.setdefault((rule.target.parts, rule.target.key), rule)
            if other is not rule:
                raise UsageError(conflict(other, rule))
        self.rules[rule.name] = rule

    def remove(self, rule: Rule) -> None:
        del self.rules[rule.name]
        self._certain_replacements = {k: r for k, r in self._certain_replacements.items() if r is not rule}

    def why_off(self, rule: Rule) -> str:
        """Says why the options or settings turn a rule off, or returns "" if they do not."""
        closeness, pattern = _closest(rule, self.options.disable)
        if pattern and closeness >= _closest(rule, self.options.enable)[0]:
            return f'disabled by "{pattern}"'
        if rule.traits.context_parallel and self.cp == 1:
            return "needs --cp above 1"
        for name, wanted in rule.when.items():
            if (value := self.settings.get(name, self.cp)) != wanted:  # a tower that is not set has the size of --cp
                return f"needs the setting {name} = {show(wanted)}, and it is {show(value)}"
        return ""

    def skips_if_untested(self, rule: Rule) -> bool:
        """Says whether a rule is skipped when its ``relies_on`` code has changed: if speed-only, and not enabled."""
        return rule.traits.speed_only and not _closest(rule, self.options.enable)[1]

    def needs_device(self, rule: Rule) -> bool:
        """Says whether a rule depends on the device: it lists devices, and ``--enable`` does not force it on."""
        return rule.device is not None and not _closest(rule, self.options.enable)[1]

    def why_not_on(self, device: Requested, rule: Rule) -> str:
        """Says why a rule is off on this device, or returns "" if it is not."""
        if not self.needs_device(rule) or device in (rule.device or ()):
            return ""
        return f"for {' and '.join(rule.device)}, and the device is {device}" if rule.device else "off until enabled"

    def select(self, pattern: str) -> list[Rule]:
        return [rule for rule in self.rules.values() if _closest(rule, [pattern])[1]]

    def unknown_name(self, pattern: str) -> str:
        names = {name for rule in self.rules.values() for name in rule.selectors}
        hint = nearest(pattern, names) or ' "autopatch list" shows them.'
        return f'no pack or rule is called "{pattern}".{hint}'

    def _tower_sizes(self) -> dict[str, int]:
        sizes = {name: int(size) for name, size in self.settings.items() if name not in self.declared}
        for name, size in sizes.items():
            if size < 1 or self.cp % size:
                advice = f"Give --cp {size}, or a multiple of it" if size > 1 else "1 leaves the tower whole"
                raise UsageError(f"{name}={size}: the size of a tower must divide --cp, which is {self.cp}. {advice}.")
        return {name.removeprefix(_TOWER_PREFIX): size for name, size in sizes.items()}

    def _check_ring(self) -> None:
        size = int(self.settings.get("cp_ring", 0))
        if size < 0:
            raise UsageError(f"cp_ring={size}: the size of a ring cannot be negative. 0 lets autopatch choose it.")
        if size and self.cp > 1 and self.cp % size:  # without --cp, it is for a Megatron script's own size
            sizes = ", ".join(str(divisor) for divisor in range(1, self.cp + 1) if self.cp % divisor == 0)
            raise UsageError(f"cp_ring={size}: the size of the ring must divide --cp, which is {self.cp} ({sizes}).")

    def _check_selectors(self, options: Options) -> None:
        for pattern in (*(options.enable or ()), *(options.disable or ())):
            is_accepted = any(fnmatchcase(name, pattern) for name in _ACCEPTED_NAMES)
            is_still_to_come = pattern.partition(".")[0].rstrip("*") == TABLE_PACK
            if not is_accepted and not is_still_to_come and not self.select(pattern):
                raise UsageError(self.unknown_name(pattern))

    def _file_options(self, pack: Pack) -> Options:
        options: dict[str, Any] = {}
        settings = {}
        for name, value in pack.values.items():
            if name not in FILE_OPTIONS or name in self.declared:
                settings[name] = self._setting_value(name, value, from_text=False, also=FILE_OPTIONS)
            elif type(value) is not FILE_OPTIONS[name]:
                raise ValueError(f'"{name}" must be of type {FILE_OPTIONS[name].__name__}, not {value!r}.')
            elif "\0" in "".join(map(str, value if isinstance(value, list) else [value])):
                raise ValueError(f'"{name}" holds a NUL character, which no path or name can.')
            else:
                options[name] = split_names(map(str, value)) if isinstance(value, list) else value
        return Options(settings=settings, **options).with_absolute_paths(os.path.dirname(pack.source))

    def _setting_value(self, name: str, value: object, *, from_text: bool, also: Iterable[str] = ()) -> Value:
        is_tower = name.startswith(_TOWER_PREFIX) and name.removeprefix(_TOWER_PREFIX).isidentifier()
        if name not in self.declared and not is_tower:
            raise UsageError(f'unknown setting "{name}".{nearest(name, [*self.declared, *also])}')
        kind = type(self.declared[name].default) if name in self.declared else int
        try:
            if from_text and isinstance(value, str):
                return parse_bool(value) if kind is bool else kind(value)
            if type(value) is kind or (kind is float and type(value) is int):
                return kind(value)
        except ValueError:
            pass
        raise UsageError(f'setting "{name}" must be of type {kind.__name__}, not {value!r}.')


def show(value: Value) -> str:
    """Formats a value as it is written in TOML."""
    return f'"{value}"' if isinstance(value, str) else str(value).lower()


def _closest(rule: Rule, patterns: Iterable[str] | None) -> tuple[int, str]:
    """Returns (specificity, pattern) for the pattern that selects a rule most specifically, or else (-1, "")."""
    best = (-1, "")
    for pattern in patterns or ():
        for depth, name in enumerate(rule.selectors):
            if fnmatchcase(name, pattern):
                best = max(best, (2 * depth + (name == pattern), pattern))
                break
    return best


def _built_in_packs() -> list[Pack]:
    names = sorted(os.listdir(layout.RULES)) if os.path.isdir(layout.RULES) else []
    packs = [read_pack(os.path.join(layout.RULES, name), built_in=True) for name in names if name.endswith(".toml")]
    if not packs:
        raise UsageError(f"no built-in rules in {layout.RULES}. The installation is broken: install it again.")
    return sorted(packs, key=lambda pack: pack.traits.order)


def _declared_settings(packs: Iterable[Pack]) -> dict[str, Setting]:
    declared: dict[str, Setting] = {}
    for setting in (setting for pack in packs for setting in pack.settings):
        if setting.name in FILE_OPTIONS and setting.name != "check":  # allowed, for older rule files
            raise UsageError(f'{setting.source}: setting "{setting.name}" has the name of an option. Rename it.')
        if declared.setdefault(setting.name, setting) is not setting:
            other = declared[setting.name].source
            raise UsageError(f'{setting.source}: setting "{setting.name}" is already declared in {other}.')
    return declared
