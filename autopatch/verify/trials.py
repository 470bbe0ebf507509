"""Runs the script with a chosen subset of the suspects, which are the rules that verify tests."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from autopatch.base import process
from autopatch.base.errors import UsageError
from autopatch.runtime import boot
from autopatch.table.table import Table
from autopatch.verify.ranks import Ranks
from autopatch.verify.recorder import link
from autopatch.verify.results import Result

CONTEXT_PARALLEL = "--cp"  # one suspect for all of context parallelism, whose rules work only together
_RECORDER_RULES, _RECORDER_PACK = str(Path(__file__).parent / "recorder/rules.toml"), "autopatch-verify"


def suspects_in(table: Table, keep: Collection[str]) -> dict[str, list[str]]:
    """Returns the rules to test: a map from each name that ``--disable`` takes to the full names of its rules.

    They are the speed-only rules, context parallelism and the user's own rules, in the order in which they wrap a
    target. Rules that ``keep`` selects are left out.
    """
    kept = set()
    for pattern in keep:
        if not table.select(pattern):
            raise UsageError(f"--keep: {table.unknown_name(pattern)}")
        kept.update(table.select(pattern))
    kernels: dict[str, list[str]] = {}
    own: dict[str, list[str]] = {}
    for rule in table.rules.values():
        if (rule.traits.speed_only or not rule.built_in) and rule not in kept and not table.why_off(rule):
            (kernels if rule.built_in else own).setdefault(rule.selectors[1], []).append(rule.name)
    return {**kernels, **({CONTEXT_PARALLEL: []} if table.cp > 1 else {}), **own}


class Trials:
    def __init__(
        self, table: Table, suspects: dict[str, list[str]], command: list[str], ranks: int, folder: str
    ) -> None:
        self._table, self._suspects, self._command, self._ranks, self._folder = table, suspects, command, ranks, folder
        self._began_at = os.stat(folder).st_ctime
        self._count = 0
        self._timeout: float | None = None

    def run(self, title: str, on: Collection[str], steps: int, noise: float = 0.0, **settings: object) -> Result:
        """Runs the script with the suspects in ``on``, and with relative noise of size ``noise`` on its weights.

        ``settings`` override the user's.
        """
        self._count += 1
        ranks = self._ranks if CONTEXT_PARALLEL in on else self._ranks // self._table.cp
        self._log(title + f", on {ranks} ranks" * (ranks > 1))
        job = link.Job(os.path.join(self._folder, str(self._count)), steps, noise, self._began_at, os.getpid())
        start = time.monotonic()
        result = Ranks(job, self._log).run(self._command, self._variables(on, settings), ranks, self._timeout)
        self._timeout = self._timeout or 120 + 10 * (time.monotonic() - start)
        return result

    def _log(self, message: str) -> None:
        if self._table.options.log != "quiet":
            process.say(f"run {self._count}: {message}")

    def _variables(self, on: Collection[str], settings: dict[str, object]) -> dict[str, str]:
        table, options = self._table, self._table.options
        off = [name for suspect, names in self._suspects.items() if suspect not in on for name in names]
        towers = {} if CONTEXT_PARALLEL in on else {f"cp.{name}": 1 for name in table.towers}
        options = replace(
            options,
            rules=(*(options.rules or ()), _RECORDER_RULES),
            enable=(*(options.enable or ()), _RECORDER_PACK),
            disable=(*(options.disable or ()), *off),
            cp=table.cp if CONTEXT_PARALLEL in on else 1,
            settings={**options.settings, **towers, **settings},
            report=os.path.join(self._folder, "report.json"),  # not over the user's
            strict=bool(options.strict) and not off,  # a rule that is enabled and does not run is a warning
            check=False,  # it would replace a faulty rule with the original, and so hide the fault
        )
        defaults = {"PYTHONHASHSEED": "0", "WANDB_MODE": "disabled"}
        defaults.update({"OMP_NUM_THREADS": "1"} if self._ranks > 1 else {})  # as torchrun does, in every run
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("_AUTOPATCH")}
        return {**defaults, **inherited, **options.as_environment(), "PYTHONPATH": boot.python_path()}
