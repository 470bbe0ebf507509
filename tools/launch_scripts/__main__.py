"""Runs the launch scripts of Megatron-LM and MindSpeed, shrunk, and writes the tables of docs/launch-scripts.md.

It only reads the checkouts that you name. Getting and building them is described by their own projects.
"""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path

from launch_scripts import examples, megatron_lm, mindspeed_suite, page, programs
from launch_scripts.runner import ROOT, Runner

# Each has a function ``sections(options, runner)``, which runs its scripts and yields parts of the page.
SUITES = {"megatron-lm": megatron_lm, "examples": examples, "programs": programs, "mindspeed": mindspeed_suite}
_MARKS = {"megatron_lm": "pretrain_gpt.py", "mindspeed": "mindspeed", "mindspeed_llm": "mindspeed_llm"}


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks are ended too
    options = parse_arguments()
    runner = Runner(options.megatron_lm, options.device, options.results, options.reuse, options.rules, options.timeout)
    sections = [section for name in options.suite or SUITES for section in SUITES[name].sections(options, runner)]
    if not sections:
        sys.exit("No script was selected.")
    if options.page:
        page.write(options.page, sections)
    for section in sections:
        print(section.summary)
    return 0 if all(section.passed for section in sections) else 1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/launch_scripts/run", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="PATTERN", help="runs only the scripts whose names match, such as 'bert/*'")
    add("--megatron-lm", type=_path, required=True, metavar="FOLDER", help="a checkout, with its dataset helpers built")
    add("--mindspeed", type=_path, metavar="FOLDER", help="a checkout")
    add("--mindspeed-llm", type=_path, metavar="FOLDER", help="a checkout")
    add("--suite", action="append", choices=SUITES, help="the default is all whose checkouts are named")
    add("--device", choices=("cpu", "npu"), default="cpu", help="npu is the fake NPU; the default is cpu")
    add("--results", type=_path, default=ROOT / "build/launch-scripts", metavar="FOLDER", help="keeps logs and results")
    add(
        "--reuse", choices=("unchanged", "passed", "none"), default="unchanged",
        help="the kept runs that are not repeated: those of the same code (the default), all that ended well, or none",
    )  # fmt: skip
    add("--rules", action="append", default=[], type=_path, metavar="FILE", help="your own rules")
    add("--page", type=_path, metavar="FILE", help="the default is docs/launch-scripts.md, without PATTERN and --rules")
    add("--timeout", type=int, default=300, metavar="SECONDS", help="for each run; the default is 300")
    options = parser.parse_args()

    for name, mark in _MARKS.items():
        if (folder := getattr(options, name)) and not (folder / mark).exists():
            parser.error(f"--{name.replace('_', '-')}: {folder} is not a checkout of that project. It has no {mark}.")
    # Megatron would build them in the checkout, which this command only reads.
    if not any(options.megatron_lm.glob("megatron/core/datasets/helpers_cpp*.so")):
        parser.error(f"the dataset helpers of {options.megatron_lm} are not built. See Megatron-LM's instructions.")
    for file in options.rules:
        if not file.is_file():
            parser.error(f"--rules: {file} is not a file.")
    if not (options.page or options.names or options.rules):  # that page is of all scripts, and autopatch as it ships
        options.page = ROOT / "docs/launch-scripts.md"
    return options


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


if __name__ == "__main__":
    sys.exit(main())
