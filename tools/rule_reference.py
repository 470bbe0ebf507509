"""Prints the rule reference: python tools/rule_reference.py > docs/rules.md"""

from __future__ import annotations

from collections.abc import Iterator

from autopatch.table.options import Options
from autopatch.table.rules import Pack, Rule
from autopatch.table.table import Table, show

HEAD = """\
# Rule reference

`tools/rule_reference.py` writes this page from [`rules/`](../rules). A rule's full name is `PACK.ID`.
`autopatch explain NAME` gives its targets and its code, and says whether it is on here.
The `context-parallel` packs are on only with `--cp` above 1."""


def conditions(rule: Rule) -> str:
    devices = [] if rule.device is None else list(rule.device) or ["`--enable`"]
    versions = [f"`{package}{wanted}`" for package, wanted in rule.requires.items()]
    return ", ".join([*devices, *versions, *(f"`{name}={show(value)}`" for name, value in rule.when.items())])


def section(pack: Pack) -> Iterator[str]:
    yield from ("", f"## {pack.name}", "", pack.summary, "", "| Id | Changes | Only for | Why |", "|---|---|---|---|")
    groups: dict[str, list[Rule]] = {}
    for rule in pack.rules:
        groups.setdefault(rule.name.split(".")[1], []).append(rule)
    for name, (first, *others) in groups.items():
        target = f"`{first.target.text.rpartition(':')[2]}`" + f" and {len(others)} more" * bool(others)
        yield f"| `{name}` | {target} | {conditions(first)} | {first.why} |"
    if pack.settings:
        yield from ("", "| Setting | Default | Meaning |", "|---|---|---|")
        yield from (f"| `{setting.name}` | `{show(setting.default)}` | {setting.why} |" for setting in pack.settings)


if __name__ == "__main__":
    print(HEAD, *(line for pack in Table(Options()).packs for line in section(pack)), sep="\n")
