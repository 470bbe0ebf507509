"""Runs benchmarks, and writes each one's table between its markers in docs/benchmarks.md.

Arguments after "--" go to each section's script: benchmarks/run smollm2 -- --device npu
"""

import argparse
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECTIONS = {
    "smollm2": "transformers_step.py SmolLM2-135M",
    "smollm2-cp": "context_parallel.py SmolLM2-135M --tokens 2048 --cp 2 --control",
    "large-shapes": "transformers_step.py Llama-3-8B Qwen3-30B-A3B --without mlp layer",
    "small-models": "transformers_step.py qwen2 gpt_oss deepseek_v3 --without checkpointing mlp layer",
    "bfloat16": "half_precision.py",
    "longest": "longest_sequence.py --plot memory.svg",
    "plain-gpt": "plain_gpt.py",
    "cp": "context_parallel.py Llama one-head Qwen3-Next Megatron-GPT",
    "megatron": "megatron_gpt.py --only kernels",
    "megatron-growth": "megatron_gpt.py --only growth",
    "megatron-loss": "megatron_gpt.py --only loss",
    "startup": "overhead.py idle runner",
    "imports": "overhead.py imports nested",
    "toy-step": "overhead.py step kernels",
    "doctor": "doctor.py",
    "operators": "compat.py operators",
    "images": "compat.py images --rounds 11",
}
ENVIRONMENTS = {"images": "vision"}  # torchvision needs another build of torch than .venv has
VERSIONS = "from autopatch.base import machine; print(machine.describe(machine.installed()))"


def output(command, folder=ROOT):
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed, so its section was left unchanged.")
    return done.stdout.strip()


def hardware():
    model = re.search(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()} ({len(os.sched_getaffinity(0))} cores)"


def measure(name, extra, folder):
    """Returns a section's text. The script runs in ``folder``, so that a plot lands beside the page."""
    python = sys.executable
    if name in ENVIRONMENTS:
        python = output([python, ROOT / "tests/helpers/environments.py", ENVIRONMENTS[name]])
    script, *arguments = SECTIONS[name].split()
    table = output([python, ROOT / "benchmarks" / script, *arguments, *extra], folder)
    command = shlex.join(["benchmarks/run", name, *(["--", *extra] if extra else [])])
    return f"{table}\n\n*`{command}` on {hardware()}, with {output([python, '-c', VERSIONS])}.*"


def around(page, name):
    """Returns the page's text up to and with a section's first marker, and from its second marker on."""
    parts = re.fullmatch(rf"(?s)(.*<!-- begin {name} -->).*(<!-- end {name} -->.*)", page.read_text())
    return parts.groups() if parts else sys.exit(f"{page} has no markers for the section {name}.")


def main():
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default all")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/benchmarks.md", help="a copy to write instead")
    arguments = parser.parse_args(words[:split])
    page, names = arguments.page.resolve(), arguments.sections or list(SECTIONS)
    if not page.is_file():
        parser.error(f"{page} does not exist. Copy docs/benchmarks.md there first.")
    for name in names:  # before hours of work
        if name not in SECTIONS:
            parser.error(f"there is no section {name}. Choose from: {', '.join(SECTIONS)}.")
        around(page, name)
    for name in names:
        print(f"Measuring {name}...", file=sys.stderr)
        text = measure(name, words[split + 1 :], page.parent)
        before, after = around(page, name)
        page.write_text(f"{before}\n{text}\n{after}")
        print(text, flush=True)


if __name__ == "__main__":
    main()
