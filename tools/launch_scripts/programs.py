"""Checks the flags of Megatron-LM's programs that lean on CUDA's tools or on Transformer Engine, against plain runs."""

from __future__ import annotations

import pickle
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from autopatch.table.flags.command_line import CommandLine
from launch_scripts import page
from launch_scripts.runner import Job, Outcome, Runner
from launch_scripts.verdicts import difference, finite_fault

_DEVICES = {"cpu": "the CPU", "npu": "the fake NPU"}
STEPS = 4
TOLERANCES = {"lm loss": 1e-5, "grad norm": 2e-3}  # relative; Megatron logs seven digits, and three decimals

_SMALL = f"""
--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 64
--position-embedding-type rope --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
--micro-batch-size 2 --global-batch-size 8 --train-iters {STEPS} --lr 1e-3 --calculate-per-token-loss
--use-cpu-initialization --no-gradient-accumulation-fusion --mock-data --tokenizer-type NullTokenizer --vocab-size 255
--split 1,0,0 --eval-iters 0 --eval-interval 100 --log-interval 1 --num-workers 0 --data-cache-path data/cache
"""
_VLM = "--ckpt-format torch --img-h 32 --img-w 32 --patch-dim 8"
_PROFILE = "--profile --profile-step-start 1 --profile-step-end 2 --tensorboard-dir kept"
_OWN_FSDP = "--use-megatron-fsdp --use-distributed-optimizer --ckpt-format fsdp_dtensor"
_SP, _CP = "--tensor-model-parallel-size 2 --sequence-parallel", "--context-parallel-size 2"


def _has_trace(folder: Path) -> bool:
    name = "trace_view.json" if folder.parent.name == "npu" else "*.pt.trace.json"  # the first is torch_npu's
    return any(
        "aten::embedding" in file.read_text() or "aten::index" in file.read_text()
        for file in folder.glob(f"kept/**/{name}")
    )


def _has_memory_log(folder: Path) -> bool:
    return any(b"mem-allocated-count" in file.read_bytes() for file in folder.glob("kept/events.*"))


def _has_snapshot(folder: Path) -> bool:
    return bool(pickle.loads((folder / "snapshot.pickle").read_bytes())["segments"])


def _has_stragglers(folder: Path) -> bool:
    return "MxRtt/Rnk" in (folder / "log").read_text()


@dataclass(frozen=True)
class Case:
    name: str
    flags: str
    ranks: int = 1
    wrote: Callable[[Path], bool] = lambda _folder: True  # whether the run left what its flags ask for
    resumes: bool = False

    def job(self, flags: str, ranks: int) -> Job:
        is_vlm = self.name.startswith("vlm")
        line = CommandLine(f"{_SMALL} {_VLM * is_vlm} {flags}".split())
        return Job(
            "pretrain_vlm.py" if is_vlm else "pretrain_gpt.py",
            {flag: line.values(flag) or [] for flag in line.flags()},
            ranks,
            {"CUDA_DEVICE_MAX_CONNECTIONS": "8" if "fsdp" in flags else "1"},  # Megatron insists on both
        )


CASES = (
    Case("memory-log", "--log-memory-to-tensorboard --tensorboard-dir kept", wrote=_has_memory_log),
    Case("memory-history", "--record-memory-history", wrote=_has_snapshot),
    Case("profile", _PROFILE, wrote=_has_trace),
    Case("pytorch-profiler", f"{_PROFILE} --use-pytorch-profiler", wrote=_has_trace),
    # The detector would listen on every address. With no valid port, it runs without its listener.
    Case("stragglers", "--log-straggler --straggler-ctrlr-port=-1 --logging-level 20", 2, _has_stragglers),
    Case("torch-fsdp2", "--use-torch-fsdp2", 2, resumes=True),
    Case("megatron-fsdp", f"{_OWN_FSDP} --data-parallel-sharding-strategy optim_grads_params", 2, resumes=True),
    Case("vlm-sequence-parallel", _SP, 2),
    Case("vlm-context-parallel", _CP, 2),
    Case("vlm-both", f"{_SP} {_CP}", 4),
)


def sections(options: Namespace, runner: Runner) -> Iterator[page.Section]:
    patterns = options.names or ["*"]
    rows = []
    for case in CASES:
        if any(fnmatch(f"programs/{case.name}", pattern) for pattern in patterns):
            rows.append((f"`{case.name}`", case.ranks, fault_of(case, runner) or "matches"))
            print(f"programs/{case.name}: {rows[-1][-1]}", flush=True)
    if rows:
        passed = sum(row[-1] == "matches" for row in rows)
        summary = f"On {_DEVICES[runner.device]}, {passed} of {len(rows)} runs match one rank without their flags."
        body = page.table(("Case", "Ranks", "Result"), rows)
        yield page.Section(f"programs on {runner.device}", summary, body, passed == len(rows))


def fault_of(case: Case, runner: Runner) -> str | None:
    expected = runner.run(case.job("", 1))
    if fault := finite_fault(expected, STEPS):
        return f"on one rank, {fault}"
    flags = case.flags
    if case.resumes:  # the first run stops after one step, and the second must give the remaining ones
        first = runner.run(case.job(f"{flags} --save kept --save-interval 1 --exit-interval 1", case.ranks), "kept")
        if fault := finite_fault(first, 1):
            return fault
        flags += f" --load ../{Path(first.folder).name}/kept"
    found = runner.run(case.job(flags, case.ranks), "kept")
    if fault := finite_fault(found, STEPS - case.resumes):
        return fault
    if not case.wrote(Path(found.folder)):
        return "it did not write what its flags ask for"
    return _mismatch(found, expected, case.resumes)


def _mismatch(found: Outcome, expected: Outcome, has_resumed: bool) -> str | None:
    if has_resumed:
        # Megatron's second line gives the mean loss of a run's first two steps, so only the last steps compare.
        found, expected = (Outcome(None, one.steps[-1:], one.folder, one.code) for one in (found, expected))
    for name, tolerance in TOLERANCES.items():
        if not (size := difference(found, expected, name)) <= tolerance:
            return f"its {name} differs from one rank's by {size:.1e}"
    return None
