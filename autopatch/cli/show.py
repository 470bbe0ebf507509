"""Formats the output of ``autopatch list`` and ``autopatch explain``, without importing a patched library."""

from __future__ import annotations

import textwrap

from autopatch.base import versions
from autopatch.base.errors import RuleProblem, UsageError
from autopatch.base.types import Device
from autopatch.hardware import devices
from autopatch.table.rules import Rule
from autopatch.table.table import Table, show


def _device(table: Table) -> Device:
    # The requested device need not be present, so that a user can preview the rules for another machine.
    requested = table.options.device or "auto"
    return devices.Choice("auto").get() if requested == "auto" else requested


def _why_off(table: Table, device: Device, rule: Rule) -> str:
    try:
        versions.check(rule.requires)
    except RuleProblem as problem:
        return table.why_off(rule) or str(problem)
    return table.why_off(rule) or table.why_not_on(device, rule)


def listing(table: Table) -> str:
    device = _device(table)
    lines = [f"device: {device}"]
    for pack in table.packs:
        if pack.rules or pack.settings:
            lines += ["", f"{pack.name} ({pack.source}): {pack.summary}".rstrip(": ")]
        width = max((len(rule.name) for rule in pack.rules), default=0)
        for rule in pack.rules:
            reason = _why_off(table, device, rule)
            line = f"  {'off' if reason else 'on ':3}  {rule.name:{width}}  {rule.action} {rule.target.text}"
            lines.append(f"{line}  ({reason})" if reason else line)
        for setting in pack.settings:
            lines.append(f"  set  {setting.name} = {show(table.settings[setting.name])}  {setting.why}".rstrip())
    return "\n".join(lines)


def explanation(table: Table, pattern: str) -> str:
    rules = table.select(pattern)
    if not rules:
        raise UsageError(table.unknown_name(pattern))
    device = _device(table)
    groups: dict[str, list[Rule]] = {}
    for rule in rules:
        groups.setdefault(rule.selectors[1], []).append(rule)
    return "\n\n".join(_explain(table, device, group) for group in groups.values())


def _explain(table: Table, device: Device, group: list[Rule]) -> str:
    rule = group[0]
    name = rule.name if len(group) == 1 else rule.selectors[1]
    reasons = dict.fromkeys(_why_off(table, device, member) for member in group)
    aliases = {True: "follow", False: "do not follow", "names": "follow in module globals only"}[rule.aliases]
    absent = "warns" if rule.traits.speed_only else "stops the run"
    facts = {
        "why": rule.why,
        "target": ", ".join(member.target.text for member in group),
        rule.action: str(rule.code),
        "device": "" if rule.device is None else ", ".join(rule.device) or "none",
        "requires": ", ".join(package + wanted for package, wanted in rule.requires.items()),
        "when": ", ".join(f"{key} = {show(value)}" for key, value in rule.when.items()),
        "aliases": aliases if rule.action in ("wrap", "replace") else "",
        "override": "takes the place of another rule's replace" if rule.override else "",
        "check": "is compared with the original under --check" if rule.check else "",
        "relies on": ", ".join(rule.relies_on),
        "if missing": "is skipped" if rule.optional else absent,
        "file": rule.source,
        "here": "; ".join(f"off: {reason}" if reason else f"on (device {device})" for reason in reasons),
        "turn off": f"--disable {name}",
    }
    wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 16, break_long_words=False, break_on_hyphens=False)
    return "\n".join([name, *(wrapper.fill(f"  {label:13} {text}") for label, text in facts.items() if text)])
