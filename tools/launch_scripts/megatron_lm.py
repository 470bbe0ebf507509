"""Runs Megatron-LM's functional configurations, and reports on each."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from fnmatch import fnmatch

from launch_scripts import configurations, page
from launch_scripts.runner import Runner
from launch_scripts.shrink import shrink
from launch_scripts.verdicts import training_fault

TARGET = 0.9


def sections(options: Namespace, runner: Runner) -> Iterator[page.Section]:
    rows = []
    for one in configurations.load(options.megatron_lm):
        if not one.exclusion and any(fnmatch(one.name, pattern) for pattern in options.names or ["*"]):
            job = shrink(one.job)
            outcome = runner.run(job)
            rows.append((f"`{one.name}`", job.ranks, training_fault(outcome) or "trains"))
            print(*rows[-1], outcome.series(), outcome.folder, flush=True)
    if rows:
        passed = sum(row[-1] == "trains" for row in rows)
        summary, body = f"{passed} of {len(rows)} train.", page.table(("Configuration", "Ranks", "Result"), rows)
        yield page.Section(f"megatron-lm on {runner.device}", summary, body, passed >= TARGET * len(rows))
