"""Each check in scripts/cuda_calls.py is one test. They share a process, as importing torch is slow."""

from pathlib import Path

import pytest

import checks
from support import Project

SCRIPT = Path(__file__).parent / "scripts/cuda_calls.py"
LATE = f"""
import runpy, torch, torch._dynamo, autopatch
with torch.device("meta"): torch.zeros(1)
torch.compile(lambda: torch.zeros(1), backend="eager")()
autopatch.activate(device="cpu")
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""

pytestmark = pytest.mark.xdist_group("cuda calls")


@pytest.fixture(scope="module", params=["from the start", "activated late"])
def results(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("calls"))
    if request.param == "from the start":
        project.autopatch("--device", "cpu", SCRIPT, env=checks.ON_PATH, timeout=600).ok()
    else:
        project.plain(LATE, env=checks.ON_PATH, timeout=600).ok()
    return project.report("results.json")


@pytest.mark.parametrize("check", checks.names_in(SCRIPT))
def test_call(results, check):
    checks.assert_passed(results[check])
