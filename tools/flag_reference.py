"""Writes the table of flags at the end of docs/mindspeed.md: python tools/flag_reference.py"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from autopatch.table.flags import entries
from autopatch.table.flags.entries import Entry

PAGE = Path(__file__).parent.parent / "docs/mindspeed.md"
HEADING = "## Table of flags\n"
HEAD = """
`tools/flag_reference.py` writes this section from [`rules/mindspeed`](../rules/mindspeed). If several rows name a flag,
the first that fits applies. A translated flag may still be refused beside certain others, and the error then says why.
"""


def code(*words: str) -> str:
    return f"`{' '.join(words).strip()}`".replace("|", "\\|")


def condition(flag: str, wanted: bool | list[str]) -> str:
    if isinstance(wanted, bool):
        return f"{'with' if wanted else 'without'} {code(flag)}"
    return "with " + " or ".join(code(flag, value) for value in wanted)


def row(entry: Entry) -> str:
    if entry.values:
        flags = [code(flag, value) for flag in entry.names() for value in entry.values]
    else:
        flags = [code(flag) for flag in (*entry.flags, *entry.megatron)]
    given = ", ".join([*flags, *(condition(*each) for each in entry.when.items())])
    return f"| {given} | {entry.kind}{', with a warning' * entry.warn} | {entry.why} |"


def sections() -> Iterator[str]:
    for title, subject in entries.subjects().items():
        yield from (f"### {title}", "", "| Flags | Here | Meaning |", "|---|---|---|", *map(row, subject), "")


def page() -> str:
    return PAGE.read_text().partition(HEADING)[0] + "\n".join([HEADING + HEAD, *sections()])


if __name__ == "__main__":
    PAGE.write_text(page())
