"""Connects ``--check``, which compares a patch's results with the original's, to the active run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from autopatch.base import process
from autopatch.base.compiling import at_trace_time
from autopatch.base.errors import AutopatchError, StrictError
from autopatch.base.types import Device, Function
from autopatch.runtime import current


def is_on() -> bool:
    return current.run is not None and bool(current.run.table.options.check)


def approves(
    rule: str,
    patched: Function,
    original: Function,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    can_fall_back: bool = True,
) -> bool:
    """Says whether ``patched`` may take this call. The comparison runs on copies, so the caller must still call."""
    import torch

    from autopatch.checks import calls

    if (run := current.run) is None:
        return True
    if torch.compiler.is_compiling():
        return _note_compiled(rule)
    return calls.approves(_CheckedRule(run, rule, can_fall_back), patched, original, args, kwargs)


@at_trace_time
def _note_compiled(rule: str) -> bool:
    assert current.run is not None
    checks = current.run.checks.of(rule)
    checks.unchecked["torch.compile traced it"] += 1
    return not checks.mismatch


class _CheckedRule:
    """Implements ``checks.calls.CheckedRule``."""

    def __init__(self, run: current.Run, name: str, can_fall_back: bool) -> None:
        self._run, self._name, self._can_fall_back = run, name, can_fall_back
        self.checks = run.checks.of(name)

    def device(self) -> Device:
        return self._run.device.get()

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        tallies = [(state.tally, state.tally.calls) for state in self._run.session.states.values()]
        try:
            yield
        finally:
            for tally, calls in tallies:
                tally.calls = calls

    def announce(self, mismatch: str) -> None:
        table, name = self._run.table, self._name
        head = f"{table.rules.get(name, name)} failed --check."
        advice = f"  To run without it: --disable {name}"
        if table.options.strict:
            raise StrictError(f"{head}\n{mismatch}\n{advice}")
        if not self._can_fall_back:
            raise AutopatchError(f"{head} The original cannot take over in mid-run.\n{mismatch}\n{advice}")
        process.say(f"warning: {head} The original runs in its place from now on.\n{mismatch}\n{advice}")
