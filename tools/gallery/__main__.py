"""Runs programs that others wrote, unedited, on the CPU and the fake NPU, and writes the table of docs/gallery.md."""

from __future__ import annotations

import argparse
import fcntl
import hashlib
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from gallery import page, programs
from gallery.programs import HERE, Program
from gallery.runner import ROOT, Runner
from gallery.verdicts import Verdict, judge

BUILD = (ROOT / "build/gallery").resolve()


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running program is ended too
    gallery = programs.load()
    options = parse_arguments(gallery)
    verdicts: dict[tuple[str, str], Verdict] = {}
    for program in (gallery[name] for name in options.names or gallery):
        checkout = options.checkouts.get(program.checkout.name) if program.checkout else None
        if program.checkout and not checkout:
            print(f"{program.name}: skipped, since no checkout named {program.checkout.name} was given")
            continue
        if checkout:
            note_another_commit(program, checkout)
        python = program.environment.build(BUILD / "environments") / "bin/python"
        data = generate_data(gallery["trl-sft"].environment.build(BUILD / "environments") / "bin/python")
        runner = Runner(program, python, BUILD / "runs" / program.name, data, checkout, options.rules, options.timeout)
        reference = runner.reference()
        for device in options.device or page.DEVICES:
            start = time.monotonic()
            verdict = verdicts[program.name, device] = judge(program, device, runner.on_device(device), reference)
            print(f"{program.name} on {device}, {time.monotonic() - start:.0f} s: {verdict}", flush=True)
    if not options.rules:  # the page describes autopatch as it ships
        page.write(ROOT / "docs/gallery.md", gallery.values(), verdicts)
    passed = sum(verdict.passed for verdict in verdicts.values())
    print(f"{passed} of {len(verdicts)} runs passed. The logs are {BUILD}/runs/<program>/<cpu, npu or stock>/log.")
    return 0 if verdicts and passed == len(verdicts) else 1


def parse_arguments(gallery: dict[str, Program]) -> argparse.Namespace:
    known = sorted({program.checkout.name for program in gallery.values() if program.checkout})
    parser = argparse.ArgumentParser(prog="tools/gallery/run", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="PROGRAM", help=f"the default is all of them: {', '.join(gallery)}")
    add("--device", action="append", choices=page.DEVICES, help="the default is both")
    add("--checkout", action="append", default=[], metavar="NAME=FOLDER", help=f"NAME is one of {', '.join(known)}")
    add("--checkouts", type=Path, metavar="FOLDER", help="a folder that holds checkouts under those names")
    add("--rules", action="append", default=[], type=Path, metavar="FILE", help="your own rules; no table is written")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for each run; the default is 600")
    options = parser.parse_args()

    if unknown := [name for name in options.names if name not in gallery]:
        parser.error(f"no program is called {unknown[0]}. The programs are {', '.join(gallery)}.")
    parent = options.checkouts
    folders = {name: parent / name for name in known if (parent / name).is_dir()} if parent else {}
    for name, _, folder in (pair.partition("=") for pair in options.checkout):
        if name not in known or not folder:
            parser.error(f"--checkout takes NAME=FOLDER, where NAME is one of {', '.join(known)}.")
        folders[name] = Path(folder)
    for path in (*folders.values(), *options.rules, *filter(None, [parent])):
        if not path.exists():
            parser.error(f"{path} does not exist.")
    options.checkouts = {name: folder.resolve() for name, folder in folders.items()}
    options.rules = [file.resolve() for file in options.rules]
    return options


def note_another_commit(program: Program, checkout: Path) -> None:
    commit = subprocess.run(["git", "-C", checkout, "rev-parse", "HEAD"], capture_output=True, text=True).stdout
    if not commit.startswith(program.checkout.commit):
        print(f"{program.name}: {checkout} is not at {program.checkout.commit}, the commit that the table names")


def generate_data(python: Path) -> Path:
    script = HERE / "data.py"
    folder = BUILD / f"data-{hashlib.sha256(script.read_bytes()).hexdigest()[:12]}"
    with open(BUILD / "data.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            subprocess.run([python, script, partial], check=True)
            partial.rename(folder)
    return folder


if __name__ == "__main__":
    sys.exit(main())
