"""Compares a parallel layout with one rank, from the same weights, on the same batches and without dropout."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from launch_scripts.runner import Flags, Job, Runner
from launch_scripts.shrink import number, with_steps
from launch_scripts.verdicts import difference, figures, finite_fault

STEPS = 3
TOLERANCES = {"lm loss": 3e-4, "grad norm": 5e-3}  # relative, for 16 bits
_OTHER_LOSSES = 2e-2  # a router's loss jumps when rounding sends a token to another expert

# Neither run saves, logs or evaluates. That is faster, and lets scripts that differ only there share their runs.
_BOOKKEEPING = re.compile(
    "ckpt(?!-format)|checkpoint|save|^--load|finetune|tensorboard|wandb|^--log(?!-interval)|timing-log|^--exit-"
    "|rerun|error-injection|manual-gc|mmap|opt_param-scheduler|distributed-timeout|--use-mcore-models"
)
# The reference has none of these, so that it shares as little code as possible with the layout.
_LAYOUT = re.compile(
    "parallel|pipeline|overlap|fsdp|distributed|^--ddp-|^--cp-|^--tp-|tp-pp-dp|across-dp|gloo|wgrad|recompute"
    "|dispatcher|deepep|cuda-graph|rng-tracker|offload|deterministic|attention-backend|accumulation-fusion|ckpt-format"
)
# With these, Megatron cannot load the kind of checkpoint that fits any layout.
_OWN_FORMAT = ("--use-megatron-fsdp", "--data-parallel-sharding-strategy", "--overlap-param-gather-with-optimizer-step")


@dataclass(frozen=True)
class Comparison:
    fault: str | None = None
    loss: float = 0  # the largest relative differences
    gradient_norm: float = 0


def compare(runner: Runner, job: Job) -> Comparison:
    """``job`` has been shrunk."""
    if any(flag in job.flags for flag in _OWN_FORMAT):
        return _through_plain_layout(runner, job)
    flags = _comparable(job.flags)
    alone = {flag: values for flag, values in flags.items() if not _LAYOUT.search(flag)}
    # Megatron pads the vocabulary to a multiple of this times the tensor-parallel size.
    alone["--make-vocab-size-divisible-by"] = ["64"]
    flags["--make-vocab-size-divisible-by"] = [str(64 // number(flags, "--tensor-model-parallel-size"))]

    first = {flag: values for flag, values in alone.items() if flag != "--rampup-batch-size"}
    first |= {"--global-batch-size": first["--micro-batch-size"], "--save": ["saved"], "--save-interval": ["1"]}
    weights = runner.run(Job(job.program, with_steps(first, 1) | {"--no-save-optim": []}), keep="saved")
    if weights.error:
        return Comparison(f"one rank cannot save its weights: {weights.error}")
    start = {"--pretrained-checkpoint": [f"../{Path(weights.folder).name}/saved"]}
    return _between(runner, Job(job.program, flags | start, job.ranks, job.variables), Job(job.program, alone | start))


def _through_plain_layout(runner: Runner, job: Job) -> Comparison:
    """A job that cannot load one rank's weights starts with those of the same layout without ``_OWN_FORMAT``."""
    flags = {flag: values for flag, values in job.flags.items() if flag not in _OWN_FORMAT}
    plain = Job(job.program, flags, job.ranks, job.variables | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    first = compare(runner, plain)
    second = _between(runner, *(replace(one, flags=_comparable(one.flags)) for one in (job, plain)))
    return Comparison(first.fault or second.fault, first.loss + second.loss, first.gradient_norm + second.gradient_norm)


def _between(runner: Runner, job: Job, reference: Job) -> Comparison:
    expected = runner.run(reference)
    if fault := finite_fault(expected, STEPS):
        return Comparison(f"its reference fails: {fault}")
    found = runner.run(job)
    if fault := finite_fault(found, STEPS):
        return Comparison(f"from its reference's weights, {fault}")
    differences = {name: difference(found, expected, name) for name in {*figures(found), *figures(expected)}}
    for name, size in sorted(differences.items()):
        if not size <= TOLERANCES.get(name, _OTHER_LOSSES):
            logs = f"{Path(found.folder).name} and {Path(expected.folder).name}"
            return Comparison(f"its {name} differs from its reference's by {size:.1e} (runs {logs})")
    return Comparison(None, differences["lm loss"], differences["grad norm"])


def _comparable(given: Flags) -> Flags:
    flags = {flag: values for flag, values in given.items() if not _BOOKKEEPING.search(flag)}
    if not any(flag in flags for flag in _OWN_FORMAT):
        flags["--ckpt-format"] = ["torch_dist"]  # the one that loads into any layout
    flags |= {"--hidden-dropout": ["0"], "--attention-dropout": ["0"], "--eval-iters": ["0"], "--split": ["1,0,0"]}
    if "--fim-data" in flags:  # like dropout, it draws from a stream that each rank has for itself
        flags["--fim-rate"] = ["1e-12"]  # Megatron refuses 0
    if "--fp16" in flags:
        flags["--initial-loss-scale"] = ["256"]  # no step is skipped
    # Sinkhorn balances the tokens that one rank holds, so a split sequence is routed differently on a GPU too.
    is_split = number(flags, "--tensor-model-parallel-size") * number(flags, "--context-parallel-size") > 1
    if is_split and flags.get("--moe-router-load-balancing-type") == ["sinkhorn"]:
        flags |= {"--moe-router-load-balancing-type": ["none"], "--moe-router-pre-softmax": []}
    return with_steps(flags, STEPS)
