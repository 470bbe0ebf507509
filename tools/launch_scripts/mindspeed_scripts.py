"""Finds the pretraining scripts in checkouts of MindSpeed and MindSpeed-LLM, and reads them without running them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from autopatch.doctor.shell import launches
from autopatch.doctor.shell.text import ScriptError
from autopatch.table.flags.command_line import CommandLine
from launch_scripts.runner import Job

_PROGRAM = r"\bpretrain_\w+\.py\b"
# Most scripts have a placeholder such as "your data path" for these.
_PATHS = {
    "--data-path": "data/corpus", "--data-cache-path": "data/cache", "--tokenizer-name-or-path": "data/hub/gpt2",
    "--tokenizer-model": "data/sentencepiece.model", "--vocab-file": "data/hub/gpt2/vocab.json",
    "--merge-file": "data/hub/gpt2/merges.txt", "--save": "saved", "--load": "saved",
    "--tensorboard-dir": "tensorboard",
    "--profile-save-path": "profile", "--hf-cfg-dir": "data/hub/gpt2", "--hf-save-dir": "hf", "--mg-save-dir": "mg",
}  # fmt: skip


@dataclass(frozen=True)
class Script:
    name: str  # the project's name, and the path in its checkout
    jobs: list[Job]  # one for each line that starts a pretraining program
    fault: str | None = None  # why it has none


def load(project: str, checkout: Path) -> Iterator[Script]:
    """A pretraining script is any ``.sh`` file that names a ``pretrain_*.py`` outside a comment."""
    for file in sorted(checkout.rglob("*.sh")):
        if re.search(rf"(?m)^[^#\n]*{_PROGRAM}", file.read_text("utf-8", "replace")):
            yield read(f"{project}/{file.relative_to(checkout)}", file, checkout)


def read(name: str, file: Path, checkout: Path) -> Script:
    try:
        found = launches.read(str(file), environment={}, folder=str(checkout)).launches
    except ScriptError as error:
        return Script(name, [], f"It cannot be read: {str(error).removeprefix(str(file.parent))}")
    first = {launch.program.place: launch for launch in reversed(found) if re.search(_PROGRAM, launch.program.text)}
    jobs = list(map(_job, first.values()))
    return Script(name, jobs, None if jobs else "It starts no pretraining program unless it is given settings.")


def _job(launch: launches.Launch) -> Job:
    line = CommandLine(launch.words())
    flags = {flag: [_PATHS[flag]] if flag in _PATHS else line.values(flag) or [] for flag in line.flags()}
    if "--yaml-cfg" in flags:
        flags["--yaml-cfg"] = [str(Path(launch.folder, *flags["--yaml-cfg"]))]
    # Megatron checks this one. The others tune Ascend's drivers and network.
    variables = {name: value for name, value in launch.variables.items() if name == "CUDA_DEVICE_MAX_CONNECTIONS"}
    return Job(Path(launch.program.text).name, flags, launch.ranks() or 1, variables)
