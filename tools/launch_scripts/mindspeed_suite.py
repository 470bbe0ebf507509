"""Parses every pretraining script of MindSpeed and MindSpeed-LLM, and trains one of each of several families."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from fnmatch import fnmatch

from launch_scripts import mindspeed_parsing, mindspeed_scripts, mindspeed_training, page
from launch_scripts.runner import Runner, commit


def sections(options: Namespace, runner: Runner) -> Iterator[page.Section]:
    checkouts = {"MindSpeed": options.mindspeed, "MindSpeed-LLM": options.mindspeed_llm}
    checkouts = {project: folder for project, folder in checkouts.items() if folder}
    scripts = [script for project, folder in checkouts.items() for script in mindspeed_scripts.load(project, folder)]
    scripts = [script for script in scripts if any(fnmatch(script.name, name) for name in options.names or ["*"])]
    versions = " and ".join(f"{project} at {commit(folder)}" for project, folder in checkouts.items())
    if scripts and runner.device == "cpu":
        yield mindspeed_parsing.section(scripts, runner, f"{versions}, parsed by {runner.code}")
    if trained := mindspeed_training.section(scripts, runner, versions):
        yield trained
