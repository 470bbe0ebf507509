"""Writes the table of docs/gallery.md."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from gallery.programs import Program
from gallery.verdicts import Verdict

DEVICES = ("cpu", "npu")
_HEAD = "| Program | From | Uses | Ranks | Reference | Tolerance | CPU | Fake NPU |\n" + "|---" * 8 + "|\n"
_TABLE = re.compile(r"(?m)^\| Program \|.*\n(?:\|.*\n)*(?:\nOf \d+ programs.*\n)?")


def write(page: Path, programs: Iterable[Program], verdicts: dict[tuple[str, str], Verdict]) -> None:
    """``verdicts`` is by program and device. The other cells keep the results that the page has."""
    text = page.read_text()
    rows = [line.strip("| ").split(" | ") for line in _TABLE.search(text)[0].splitlines() if line.startswith("| `")]
    results = {
        (row[0].strip("`"), device): cell for row in rows for device, cell in zip(DEVICES, row[-2:], strict=True)
    }
    results |= {key: str(verdict).replace("|", "/") for key, verdict in verdicts.items()}
    rows = [[*_about(one), *(results.get((one.name, device), "not run") for device in DEVICES)] for one in programs]
    cpu, npu = (sum(row[column].startswith(("matches", "trains")) for row in rows) for column in (-2, -1))
    table = _HEAD + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    table += f"\nOf {len(rows)} programs, {cpu} pass on the CPU and {npu} on the fake NPU.\n"
    page.write_text(_TABLE.sub(lambda _: table, text))


def _about(program: Program) -> list[str]:
    checkout, reference = program.checkout, program.reference
    source = f"{program.project} at {checkout.commit}, as `{checkout.name}`" if checkout else program.project
    comparison = [reference.says, f"{program.tolerance:.0e}"] if reference else ["none can run", "none"]
    return [f"`{program.name}`", source, program.uses, str(program.ranks), *comparison]
