"""Runs Megatron-LM's functional configurations, and reports on each."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.util import find_spec
from itertools import groupby

from launch_scripts import configurations, page
from launch_scripts.comparison import compare
from launch_scripts.configurations import Configuration
from launch_scripts.runner import Runner
from launch_scripts.shrink import AT_MOST, PATHS, layout, shrink
from launch_scripts.verdicts import training_fault

TARGET = 0.9
_DEVICES = {"cpu": "the CPU", "npu": "the fake NPU"}
_HEAD = ("Configuration", "Layout", "Loss", "Against one rank")


@dataclass(frozen=True)
class Row:
    name: str
    layout: str
    fault: str | None
    losses: str = ""
    comparison: str = ""

    def cells(self) -> tuple[str, str, str, str]:
        return f"`{self.name}`", self.layout, self.losses, self.comparison


def sections(options: Namespace, runner: Runner) -> Iterator[page.Section]:
    everything = configurations.load(options.megatron_lm)
    counted = [one for one in everything if not one.exclusion]
    chosen = [one for one in counted if any(fnmatch(one.name, pattern) for pattern in options.names or ["*"])]
    if not chosen:
        return
    if not find_spec("tensorboard"):  # Megatron would go on, and skip every --log-*-to-tensorboard
        sys.exit("Megatron-LM's configurations log to TensorBoard. Install it: pip install tensorboard")
    rows = [examine(one, runner) for one in chosen]
    passed, failed = [row for row in rows if not row.fault], [row for row in rows if row.fault]

    among = f"{len(rows)}" if len(rows) == len(counted) else f"a sample of {len(rows)}"
    share = len(passed) / len(rows)
    summary = f"On {_DEVICES[runner.device]}, {len(passed)} of {among} configurations pass ({share:.1%})."
    exclusions = Counter(one.exclusion for one in everything if one.exclusion)
    body = f"The checkout has {len(everything)}, of which {len(counted)} are counted. Of the others, "
    body += "; ".join(f"{count} {reason}" for reason, count in exclusions.most_common())
    kept = ", or were kept from earlier code by `--reuse passed`" * (runner.codes() != [runner.code])
    body += f".\nThe runs are of {runner.code}{kept}.\n\n"
    families = {name: list(group) for name, group in groupby(rows, lambda row: row.name.partition("/")[0])}
    counts = ((f"`{name}`", sum(not row.fault for row in group), len(group)) for name, group in families.items())
    body += page.table(("Family", "Pass", "Of"), counts) + "\n"
    if failed:
        body += page.table(("Fails", "Layout", "Cause"), ((f"`{row.name}`", row.layout, row.fault) for row in failed))
    body += "\n" + page.table(_HEAD, (row.cells() for row in passed))
    yield _limits()
    yield page.Section(f"megatron-lm on {runner.device}", summary, body, share >= TARGET)


def _limits() -> page.Section:
    def rows(values: Mapping[str, object], form: str) -> Iterator[tuple[str, str]]:
        for value, flags in groupby(sorted(values, key=values.get), values.get):
            yield form.format(value), ", ".join(f"`{flag}`" for flag in flags)

    body = page.table(("Becomes", "Flags"), (*rows(AT_MOST, "at most {}"), *rows(PATHS, "`{}`")))
    return page.Section(
        "shrinking", f"Shrinking limits {len(AT_MOST)} sizes and replaces {len(PATHS)} paths.", body, True
    )


def examine(configuration: Configuration, runner: Runner) -> Row:
    job = shrink(configuration.job)
    outcome = runner.run(job)
    if fault := training_fault(outcome):
        if "--error-injection-rate" in job.flags and fault in ("exit status 16", "exit status 17"):
            fault = f"It injects an error on purpose, and Megatron stops as it should, with {fault}."
        row = Row(configuration.name, layout(job), fault)
    else:
        first, *_, last = outcome.series()
        fault, against = None, "is one rank"
        if job.ranks > 1:
            comparison = compare(runner, job)
            fault, against = comparison.fault, f"{comparison.loss:.0e}, {comparison.gradient_norm:.0e}"
        row = Row(configuration.name, layout(job), fault, f"{first:.3f} to {last:.3f}", against.replace("0e+00", "0"))
    print(f"{row.name}: {row.fault or f'{row.losses}; {row.comparison}'} [{outcome.folder}]", flush=True)
    return row
