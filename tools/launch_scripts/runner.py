"""Runs one of Megatron-LM's programs, unedited, on some ranks, and keeps its log and outcome on disk."""

from __future__ import annotations

import ctypes
import hashlib
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import psutil

from forks import Interpreter
from targets import CPU, FAKE_NPU

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
Flags = dict[str, list[str]]  # {"--bf16": [], "--num-layers": ["2"]}

# No library calls a service, and nothing is written into the checkout.
_VARIABLES = {
    "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false", "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "PYTHONDONTWRITEBYTECODE": "1",
}  # fmt: skip
_PR_SET_CHILD_SUBREAPER = 36
_STEP = re.compile(r" iteration +\d+/ *\d+ \|.*")
# A refusal lists its flags on the lines that follow.
_EXCEPTION = re.compile(
    r"(?m)^(?:\[rank\d+\]: ?)?(?:[\w.]+\.(?=\w*Error))?"
    r"([\w.]*(?:Error|Exception)\b.*(?:\n  --.*)*|[\w.-]+\.py: error: .*)$"
)


@dataclass(frozen=True)
class Job:
    """Paths in its flags are relative to a new folder, in which ``data/`` is what ``data.py`` generates."""

    program: str  # in the checkout, such as "pretrain_gpt.py"
    flags: Flags
    ranks: int = 1
    variables: dict[str, str] = field(default_factory=dict)

    def arguments(self) -> list[str]:
        return [word for flag, values in sorted(self.flags.items()) for word in (flag, *values)]


@dataclass(frozen=True)
class Outcome:
    error: str | None  # why the program failed, if it did
    steps: list[dict[str, float]]  # each logged step's figures by Megatron's names: "lm loss", "grad norm" and so on
    folder: str  # holds the file "log"
    code: str  # the versions of autopatch and the checkout that ran

    def series(self, name: str = "lm loss") -> list[float]:
        """A figure of each step that was not skipped. Megatron leaves a loss that is NaN out of its log."""
        return [step.get(name, math.nan) for step in self.steps if not step.get("number of skipped iterations")]


@dataclass(frozen=True)
class Runner:
    checkout: Path
    device: str
    results: Path
    reuse: str = "unchanged"
    rules: list[Path] = field(default_factory=list)
    timeout: int = 300
    _finished: dict[Path, Outcome] = field(default_factory=dict)

    @cached_property
    def code(self) -> str:
        return f"autopatch at {commit(ROOT, 'autopatch', 'rules', 'tools')} on Megatron-LM at {commit(self.checkout)}"

    def run(self, job: Job, keep: str | None = None) -> Outcome:
        """Runs the job unless an equal one has run. Of the files that it writes, only ``keep`` is not deleted."""
        folder = self.results / self.device / _digest(job.program, job.arguments(), job.ranks, job.variables, self._key)
        if folder not in self._finished:
            self._finished[folder] = self._kept(folder) or self._run(job, folder, keep)
        return self._finished[folder]

    def codes(self) -> list[str]:
        """The versions behind the outcomes so far. With ``reuse="passed"`` there may be several."""
        return sorted({outcome.code for outcome in self._finished.values()})

    def _kept(self, folder: Path) -> Outcome | None:
        if self.reuse == "none" or not (folder / "outcome.json").exists():
            return None
        outcome = Outcome(**json.loads((folder / "outcome.json").read_text()))
        is_good = not outcome.error if self.reuse == "passed" else outcome.code == self.code
        return outcome if is_good else None

    def _run(self, job: Job, folder: Path, keep: str | None) -> Outcome:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "data").symlink_to(self._data)
        for tokenizer in (self._data / "hub").iterdir():  # Megatron asks transformers for these by their hub names
            (folder / tokenizer.name).symlink_to(tokenizer)
        error, log = self._call(folder, self.checkout / job.program, job.arguments(), job.ranks, job.variables)
        for path in folder.iterdir():
            if path.is_dir() and not path.is_symlink() and path.name != keep:
                shutil.rmtree(path)
        outcome = Outcome(error, read_steps(log), str(folder), self.code)
        (folder / "outcome.json").write_text(json.dumps(asdict(outcome)))
        return outcome

    def _call(
        self, folder: Path, program: Path, arguments: list[str], ranks: int, variables: dict[str, str]
    ) -> tuple[str | None, str]:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a dead rank's children stay our descendants
        try:
            result = self._python.run(
                folder, program, *arguments, ranks=ranks, timeout=self.timeout, variables=variables
            )
            log = result.out + result.err
            error = (read_cause(result.err) or f"exit status {result.status}") if result.status else None
        except AssertionError as failure:  # its first line says that time ran out, and the others are the output
            log, error = str(failure), str(failure).partition("\n")[0]
        finally:
            _end_leftovers(folder)
        launch = ["torchrun", f"--nproc-per-node={ranks}", "-m", "autopatch", str(program), *arguments]
        command = shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *launch])
        (folder / "log").write_text(f"{command}\n\n{log}")
        return error, log

    @cached_property
    def _key(self) -> str:
        """What every run depends on, apart from its job and the code."""
        return _digest(self._data.name, [file.read_bytes() for file in self.rules])

    @cached_property
    def _python(self) -> Interpreter:
        target = FAKE_NPU if self.device == "npu" else CPU
        path = [str(self.checkout), target.env["PYTHONPATH"], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        variables = {**_VARIABLES, "PYTHONPATH": os.pathsep.join(filter(None, path))}
        options = tuple(f"--rules={file}" for file in self.rules)
        return Interpreter(target, options, "launch_scripts.preloaded", tuple(variables.items()))

    @cached_property
    def _data(self) -> Path:
        script = HERE / "data.py"
        folder = self.results / f"data-{_digest(script.read_bytes())}"
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            if error := self._call(partial, script, [], 0, {})[0]:
                sys.exit(f"The training data could not be generated: {error}\nSee {partial / 'log'}.")
            partial.rename(folder)
        return folder


def _end_leftovers(folder: Path) -> None:
    """Ends what a job has left running, such as the checkpoint writer of a rank that was killed."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(folder.resolve()):
                process.kill()


def commit(checkout: Path, *paths: str) -> str:
    """Names the commit, and any changes to ``paths`` since then."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", "-C", checkout, *arguments], capture_output=True, text=True).stdout.strip()

    name, changes = git("rev-parse", "--short", "HEAD") or "an unknown commit", git("diff", "HEAD", "--", *paths)
    return f"{name} with changes ({_digest(changes)[:6]})" if changes else name


def read_steps(log: str) -> list[dict[str, float]]:
    figures = (re.findall(r"\| ([^|:]+): +([-+.\dE]+|nan|-?inf|NAN|-?INF) (?=\|)", line) for line in _STEP.findall(log))
    return [{name: float(value) for name, value in step} for step in figures]


def read_cause(log: str) -> str | None:
    """The exception that ended the first rank to fail, cut to fit a table."""
    causes = [line for line in _EXCEPTION.findall(log) if not re.search("Connection (closed|reset) by peer", line)]
    if not causes:
        return None
    cause = max(causes, key=lambda cause: (cause.startswith(causes[-1]), len(cause)))  # ranks cut into each other's
    return " ".join(re.sub(r"(?<![\w.])/[^\s'\"]+/", ".../", cause).split())[:320]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
