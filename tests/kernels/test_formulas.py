"""Each check in scripts/formulas.py is one test, on each device."""

from pathlib import Path

import pytest

import checks
from support import Project

SCRIPT = Path(__file__).parent / "scripts/formulas.py"

pytestmark = pytest.mark.xdist_group("kernels")


@pytest.fixture(scope="module")
def results(target, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("kernels"))
    project.python(SCRIPT, env=target.env, timeout=600).ok()
    return project.report("results.json")


@pytest.mark.parametrize("check", checks.names_in(SCRIPT))
def test_kernel(results, check):
    checks.assert_passed(results[check])
