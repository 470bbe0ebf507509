"""Runs Megatron-LM's functional configurations, and reports on each."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch

from launch_scripts import configurations, page
from launch_scripts.comparison import compare
from launch_scripts.configurations import Configuration
from launch_scripts.runner import Runner
from launch_scripts.shrink import layout, shrink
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
    rows = [examine(one, runner) for one in chosen]
    passed, failed = [row for row in rows if not row.fault], [row for row in rows if row.fault]

    among = f"{len(rows)}" if len(rows) == len(counted) else f"a sample of {len(rows)}"
    share = len(passed) / len(rows)
    summary = f"On {_DEVICES[runner.device]}, {len(passed)} of {among} configurations pass ({share:.1%})."
    exclusions = Counter(one.exclusion for one in everything if one.exclusion)
    body = f"The checkout has {len(everything)}, of which {len(counted)} are counted"
    body += "".join(f"; {count} {reason}" for reason, count in exclusions.most_common())
    body += f".\nThe runs are of {' and of '.join(runner.codes())}.\n\n"
    if failed:
        body += page.table(("Fails", "Layout", "Cause"), ((f"`{row.name}`", row.layout, row.fault) for row in failed))
    body += "\n" + page.table(_HEAD, (row.cells() for row in passed))
    yield page.Section(f"megatron-lm on {runner.device}", summary, body, share >= TARGET)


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
