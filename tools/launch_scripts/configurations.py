"""Reads Megatron-LM's functional configurations as its own test harness does, but runs none of their shell code."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import yaml

from launch_scripts.runner import Flags, Job

_PROGRAMS = {
    "gpt": "pretrain_gpt.py", "moe": "pretrain_gpt.py", "mixtral": "pretrain_gpt.py", "bert": "pretrain_bert.py",
    "t5": "pretrain_t5.py",
}  # fmt: skip
_RANKS = 8  # the harness's default


@dataclass(frozen=True)
class Configuration:
    name: str  # such as "bert/bert_mcore_tp1_pp2"
    job: Job
    exclusion: str | None  # why it is not counted, if it is not


def load(checkout: Path) -> list[Configuration]:
    cases = checkout / "tests/functional_tests/test_cases"
    return [_read(file) for family in _PROGRAMS for file in sorted(cases.glob(f"{family}/*/model_config.yaml"))]


def _read(file: Path) -> Configuration:
    family, content = file.parents[1].name, yaml.safe_load(file.read_bytes())
    given = content.get("MODEL_ARGS") or {}
    flags = {flag: _words(value) for flag, value in given.items()}
    variables = {name: str(value) for name, value in (content.get("ENV_VARS") or {}).items()}
    # Release runs take many nodes, and their files do not say how many.
    ranks = 1024 if content.get("TEST_TYPE") == "release" else _RANKS
    job = Job(_PROGRAMS[family], flags, ranks, variables)
    return Configuration(f"{family}/{file.parent.name}", job, _exclusion(content.get("MODE"), flags))


def _words(value: object) -> list[str]:
    if value is True:
        return []
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value).removeprefix("[").removesuffix("]")
    text = text.replace("${REPEAT}", "1")  # the harness's count of repeats, which some use as a seed
    return text.replace("\\", "").split()  # backslashes protect a pipeline layout from the harness's shell


def _exclusion(mode: str | None, flags: Flags) -> str | None:
    if mode == "inference" or not flags:
        return "are inference"
    if mode == "rl":
        return "are reinforcement learning on an inference server"
    return "need FP8" if "--fp8-format" in flags else None
