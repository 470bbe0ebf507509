"""Writes the generated parts of docs/launch-scripts.md, each between two comments that name it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Section:
    name: str  # it replaces the text between <!-- begin NAME --> and <!-- end NAME -->
    summary: str  # one sentence, which is also printed
    body: str
    passed: bool  # whether it reached its target, which decides the exit status


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [" | ".join(str(cell).replace("|", "\\|") for cell in row) for row in (head, *rows)]
    first, *rest = (f"| {line} |\n" for line in lines)
    return first + "|---" * len(head) + "|\n" + "".join(rest)


def write(page: Path, sections: Iterable[Section]) -> None:
    """The rest of the page stays as it is. A section that the page lacks is added at its end."""
    text = page.read_text() if page.exists() else ""
    for section in sections:
        begin, end = f"<!-- begin {section.name} -->", f"<!-- end {section.name} -->"
        new = f"{begin}\n{section.summary}\n\n{section.body.strip()}\n{end}"
        old = re.search(f"(?s){re.escape(begin)}.*?{re.escape(end)}", text)
        text = text.replace(old[0], new) if old else f"{text}\n{new}\n"
    page.write_text(text)
