"""Runs doctor and the tests on each cell, and writes the cell's row in docs/versions.md."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import environments
from support import ROOT, execute

CELLS = ("oldest", "mindspeed-llm", "vllm-ascend", "tested", "newest")  # "tested" is the environment of tests/run
WITH_NPU = ("mindspeed-llm", "vllm-ascend", "tested")  # these run the tests on the fake NPU too
COLUMNS = ("python", "torch", "transformers", "accelerate", "datasets", "megatron-core")
_ABOUT_RELEASES = "a short test of the tested cell with, say, transformers==5.4.0,accelerate==1.12.0"
TABLE = ROOT / "docs/versions.md"


def doctor(python):
    result = execute([python, "-m", "autopatch", "doctor", "--json", "--device=cpu"], ROOT, timeout=900)
    return json.loads(result.out or result.ok())


def record(report):
    """Adds the fingerprints that doctor saw to the rule files."""
    for entry in report["rules"]:
        pack, name = entry["id"].split(".")[:2]
        path = ROOT / f"rules/{pack}.toml"
        for target, fingerprint in entry["fingerprints"].items():
            text = path.read_text()
            line = re.search(rf'(?ms)^id = "{name}"$.*?^relies_on\."{re.escape(target)}" = (\[.*?\])$', text)
            known = json.dumps(list(dict.fromkeys([*json.loads(line[1]), fingerprint])))
            path.write_text(text[: line.start(1)] + known + text[line.end(1) :])


@contextmanager
def recording(python, is_wanted):
    """Before the tests, or the rules under test would step aside. Gives a function that keeps what it has added."""
    before = {path: path.read_text() for path in ROOT.glob("rules/*.toml")} if is_wanted else {}
    try:
        if is_wanted:
            record(doctor(python))
        yield before.clear
    finally:
        for path, text in before.items():
            path.write_text(text)


def tests(python, *options):
    """How many passed, failed and were skipped."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        common = ["--numprocesses=2", "--dist=loadgroup", "-q", f"--junitxml={results}"]
        # A package that an older release hides may still announce a plugin of its own.
        variables = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        subprocess.run([python, "-m", "pytest", "-p", "xdist.plugin", *common, *options], cwd=ROOT, env=variables)
        counts = {
            name: int(value)
            for name, value in ElementTree.parse(results).find("testsuite").items()
            if value.isdecimal()
        }
    failed = counts["failures"] + counts["errors"]
    return counts["tests"] - failed - counts["skipped"], failed, counts["skipped"]


def try_releases(pins, records):
    """For a release between two cells."""
    python = environments.with_releases(pins.split(","))
    with recording(python, records) as keep:
        passed, failed, skipped = tests(python, "--slow", "tests/matrix/test_release.py")
        if passed and not (failed or skipped):
            keep()
    print(f"{pins}: {passed} pass, {failed} fail, {skipped} skipped", flush=True)
    return passed and not (failed or skipped)


def run(cell, records):
    python = sys.executable if cell == "tested" else environments.python(cell)
    with recording(python, records) as keep:
        passed, failed, skipped = tests(python, *["--device=cpu"] * (cell not in WITH_NPU))
        if passed and not failed:
            keep()
    report = doctor(python)
    for finding in report["findings"]:
        print(*finding.values(), sep="\n  ")
    fitting = sum(entry["status"] in ("fits", "off") for entry in report["rules"])
    verdict = f"{len(report['findings'])} findings" if report["findings"] else "clean"
    outcome = f"{passed} pass, " + f"**{failed} fail**, " * bool(failed) + f"{skipped} skipped"
    row = " | ".join(
        [
            "",
            cell,
            *(report["versions"][name].partition("+")[0] for name in COLUMNS),
            f"{verdict}, {fitting} rules",
            outcome,
            "",
        ]
    )
    print(row.strip(), flush=True)
    TABLE.write_text(re.sub(rf"(?m)^\| {cell} \|.*$", row.strip(), TABLE.read_text()))
    return passed and not failed and not report["findings"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="tests/matrix/run", description=__doc__)
    parser.add_argument("cells", nargs="*", metavar="CELL", help=f"of {', '.join(CELLS)}; all by default")
    parser.add_argument("--release", action="append", default=[], metavar="PINS", help=_ABOUT_RELEASES)
    parser.add_argument("--record", action="store_true", help="if a cell's tests pass, add its fingerprints to rules/")
    arguments = parser.parse_args()
    if unknown := set(arguments.cells) - set(CELLS):
        parser.error(f"there is no cell {min(unknown)}")
    outcomes = [try_releases(pins, arguments.record) for pins in arguments.release]
    outcomes += [run(cell, arguments.record) for cell in arguments.cells or (() if outcomes else CELLS)]
    sys.exit(not all(outcomes))
