"""Runs many checks in one process, as importing torch is slow, and lets pytest show each as a test."""

import json
import os
import re
import traceback
from importlib.metadata import distributions, version
from pathlib import Path
from unittest import SkipTest

from packaging.requirements import Requirement

ON_PATH = {"PYTHONPATH": str(Path(__file__).parent)}


def names_in(script):
    return re.findall(r"(?m)^def (check_\w+)", Path(script).read_text())


def assert_passed(result):
    if result.startswith("skipped: "):
        raise SkipTest(result.removeprefix("skipped: "))
    assert result == "passed", result


def need(requirement):
    wanted = Requirement(requirement)
    is_installed = any(distributions(name=wanted.name))
    if not (is_installed and wanted.specifier.contains(version(wanted.name), prereleases=True)):
        raise SkipTest(f"needs {requirement}")


def run(namespace):
    """Writes results.json. ONLY=text picks the checks whose names hold it, and prints what went wrong."""
    only, results = os.environ.get("ONLY"), {}
    for name, check in list(namespace.items()):
        if name.startswith("check_") and (only or "") in name:
            try:
                check()
                results[name] = "passed"
            except SkipTest as reason:
                results[name] = f"skipped: {reason}"
            except BaseException:
                results[name] = traceback.format_exc()
                if only:
                    print(name, results[name])
    rank = int(os.environ.get("RANK", 0))
    Path(f"results{rank or ''}.json").write_text(json.dumps(results))
