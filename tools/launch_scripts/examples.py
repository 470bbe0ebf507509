"""Runs the command of each of Megatron-LM's example pretraining scripts, with only its sizes and paths changed."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

from autopatch.doctor.shell import launches
from autopatch.table.flags.command_line import CommandLine
from launch_scripts import page
from launch_scripts.runner import Flags, Job, Runner
from launch_scripts.shrink import layout, shrink
from launch_scripts.verdicts import training_fault

_DEVICES = {"cpu": "the CPU", "npu": "the fake NPU"}


@dataclass(frozen=True)
class Example:
    script: str  # in examples/
    sizes: Flags = field(default_factory=dict)  # and paths, beyond the general rules of shrink.py
    # Flags that must stop it with this text. It then runs again without them.
    stops: dict[str, str] = field(default_factory=dict)
    reason: str = ""  # why they stop it, for the table
    starts_in: str = ""


EXAMPLES = (
    Example(
        "gpt3/train_gpt3_175b_distributed.sh", stops={"--rampup-batch-size": "expected no batch-size rampup"},
        reason="which Megatron rejects beside `--train-iters` on any device",
    ),
    Example(
        "llama/train_llama3_8b_h100_fp8.sh", {"--tokenizer-model": ["data/hub/gpt2"]},
        stops={"--fp8-format": "--fp8-format hybrid needs", "--fp8-param-gather": "--fp8-param-gather needs"},
        reason="which autopatch refuses by name",
    ),
    Example("mixtral/train_mixtral_8x7b_distributed.sh"),
    Example("bert/train_bert_340m_distributed.sh"),
    Example("t5/train_t5_220m_distributed.sh"),
    Example("mamba/train.sh", {"--num-layers": ["8"], "--hidden-size": ["256"]}, starts_in="examples/mamba"),
)  # fmt: skip


def sections(options: Namespace, runner: Runner) -> Iterator[page.Section]:
    patterns = options.names or ["*"]
    rows, verdicts = [], []
    for example in EXAMPLES:
        if not any(fnmatch(f"examples/{example.script}", pattern) for pattern in patterns):
            continue
        job = read(example, runner.checkout)
        trains, result = examine(example, job, runner)
        verdicts.append(trains)
        rows.append((f"`{example.script}`", layout(job), result))
        print(f"examples/{example.script}: {result}", flush=True)
    if rows:
        summary = f"On {_DEVICES[runner.device]}, {sum(verdicts)} of {len(rows)} example scripts train."
        body = page.table(("Script", "Layout", "Result"), rows)
        yield page.Section(f"examples on {runner.device}", summary, body, all(verdicts))


def examine(example: Example, job: Job, runner: Runner) -> tuple[bool, str]:
    """Returns whether the script trains, and a sentence for the table."""
    if example.stops:
        outcome = runner.run(job)
        log = Path(outcome.folder, "log").read_text()
        if outcome.steps or not all(text in log for text in example.stops.values()):
            return False, f"It did not stop at {' and '.join(example.stops)}: {outcome.error}"
        job = replace(job, flags={flag: values for flag, values in job.flags.items() if flag not in example.stops})
    outcome = runner.run(job)
    if fault := training_fault(outcome):
        return False, f"{fault} (run {Path(outcome.folder).name})"
    first, *_, last = outcome.series()
    result = f"Its loss goes from {first:.3f} to {last:.3f}"
    if example.stops:
        result += f" without {' and '.join(f'`{flag}`' for flag in example.stops)}, {example.reason}"
    return True, f"{result}."


def read(example: Example, checkout: Path) -> Job:
    """Returns the script's job, shrunk. The script itself does not run, so its addresses are never used."""
    paths = ["path"] * 5  # each script takes its paths as arguments
    file, folder = checkout / "examples" / example.script, checkout / example.starts_in
    launch = launches.read(str(file), paths, {}, str(folder)).launches[0]
    line = CommandLine(launch.words())
    flags = {flag: line.values(flag) or [] for flag in line.flags()}
    program = (folder / launch.program.text).resolve().relative_to(checkout)
    job = shrink(Job(str(program), flags, launch.ranks() or 1, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}))
    return replace(job, flags=job.flags | example.sizes)
