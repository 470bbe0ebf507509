"""Runs a script of checks twice. Under plain Python each must hit the fault that it names, and under autopatch pass."""

import ast
import json
import re
import sys
from functools import cache
from pathlib import Path

import pytest

import checks
from support import execute


def cases(script, *rest):
    """A check's docstring is "Stock: REGEX". One with no docstring must pass both ways."""
    functions = [node for node in ast.parse(Path(script).read_text()).body if isinstance(node, ast.FunctionDef)]
    label = "-".join(map(str, (Path(script).stem, *rest)))
    mark = pytest.mark.xdist_group(label)
    return [
        pytest.param(script, node.name, ast.get_docstring(node), *rest, id=f"{label}-{node.name}", marks=mark)
        for node in functions
        if node.name.startswith("check_")
    ]


def runner(tmp_path_factory):
    @cache
    def results(script, is_patched, python, options, variables):
        folder = tmp_path_factory.mktemp(Path(script).stem)
        start = ["-m", "autopatch", "--report=report.json", *options] if is_patched else []
        environment = {**checks.ON_PATH, "HF_HOME": folder / "cache", **dict(variables)}
        execute([python, *start, script], folder, environment, timeout=900).ok()
        return json.loads((folder / "results.json").read_text())

    def compare(script, check, docstring, python=sys.executable, options=(), variables=None):
        stock, patched = (
            results(script, is_patched, python, tuple(options), tuple((variables or {}).items()))[check]
            for is_patched in (False, True)
        )
        checks.assert_passed(patched)
        fault = docstring.removeprefix("Stock: ") if docstring else "^passed$"
        assert re.search(fault, stock), f"stock does not fail with {fault!r}:\n{stock}"

    return compare
