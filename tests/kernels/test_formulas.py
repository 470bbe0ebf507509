"""Each check in scripts/formulas.py is one test, on the portable path and on the NPU's."""

import os
from pathlib import Path

import pytest

import checks
from support import ROOT, Project

SCRIPT = Path(__file__).parent / "scripts/formulas.py"

pytestmark = pytest.mark.xdist_group("kernels")


@pytest.fixture(scope="module", params=["portable", "npu"])
def results(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("kernels"))
    path = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests/stand_in")])
    project.python(SCRIPT, request.param, env={"PYTHONPATH": path}).ok()
    return project.report("results.json")


@pytest.mark.parametrize("check", checks.names_in(SCRIPT))
def test_kernel(results, check):
    assert results[check] == "passed", results[check]
