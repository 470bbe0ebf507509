"""Each check in scripts/npu_device.py and scripts/npu_operators.py is one test."""

import json
from pathlib import Path

import pytest

import checks
from support import Project
from targets import STAND_IN, needs_stand_in

SCRIPTS = Path(__file__).parent / "scripts"

pytestmark = pytest.mark.xdist_group("npu")


def run_checks(script, npu, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("npu"))
    project.start("runner", SCRIPTS / script, env=npu.env).ok()
    return project.report("results.json")


@pytest.fixture(scope="module")
def device(npu, tmp_path_factory):
    return run_checks("npu_device.py", npu, tmp_path_factory)


@pytest.fixture(scope="module")
def operators(npu, tmp_path_factory):
    return run_checks("npu_operators.py", npu, tmp_path_factory)


@pytest.mark.parametrize("check", checks.names_in(SCRIPTS / "npu_device.py"))
def test_device(device, check):
    checks.assert_passed(device[check])


@pytest.mark.parametrize("check", checks.names_in(SCRIPTS / "npu_operators.py"))
def test_operator(operators, check):
    checks.assert_passed(operators[check])


@needs_stand_in
def test_the_stand_in_counts_calls_and_needs_no_vendor_wheel(project):
    script = """
        import torch, torch_npu
        x = torch.ones(1, 2, 3, 4).npu()
        torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", sink=torch.ones(2).npu())
        torch_npu.npu_swiglu(torch.ops.npu.npu_swiglu(x))
    """
    project.plain(script, env={"PYTHONPATH": STAND_IN, "STAND_IN_CALLS": "calls"}).ok()
    attention = {f"npu_fusion_attention{kind}": 1 for kind in ("", " BNSD", " sink")}
    assert json.loads((project.folder / "calls").read_text()) == {**attention, "npu_swiglu": 2}
