"""Formats the losses, errors, step times and peak memory of two runs as a table."""

from __future__ import annotations

from collections.abc import Callable

from autopatch.verify.results import Gap, Result

_MAX_CALLS = 5


def side_by_side(expected: Result, found: Result, gaps: list[Gap]) -> str:
    if expected.steps:
        rows = [["", "needed rules", "all rules", "loss error", "gradient error", ""]]
        for number, (one, other, gap) in enumerate(zip(expected.series, found.series, gaps, strict=False), 1):
            losses = (_or_dash(step.loss, "{:.6f}".format) for step in (one, other))
            rows.append([f"loss, step {number}", *losses, f"{gap.loss:.1e}", f"{gap.tensors:.1e}", _place(gap)])
        rows.append(_pair("step time", expected.seconds, found.seconds, _duration))
    else:
        rows = [["", "needed rules", "all rules", "error", ""]]
        worst = sorted(sorted(enumerate(gaps, 1), key=lambda item: -item[1].tensors)[:_MAX_CALLS])
        rows += ([f"call {number}", "", "", f"{gap.tensors:.1e}", _place(gap)] for number, gap in worst)
    rows.append(_pair("peak memory", expected.memory, found.memory, lambda size: f"{size / 2**20:,.0f} MiB"))
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    aligned = (
        [cell.rjust(widths[n]) if 0 < n < len(widths) - 1 else cell.ljust(widths[n]) for n, cell in enumerate(row)]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def _place(gap: Gap) -> str:
    return f"({gap.where})" if gap.tensors else ""


def _pair(label: str, expected: float | None, found: float | None, show: Callable[[float], str]) -> list[str]:
    ratio = f"({found / expected:.2f}x)" if expected and found else ""
    return [label, _or_dash(expected or None, show), _or_dash(found or None, show), ratio]


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def _or_dash(value: float | None, show: Callable[[float], str]) -> str:
    return "-" if value is None else show(value)
