"""Each check in three of the scripts is one test."""

from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

import checks
from support import Project

SCRIPTS = Path(__file__).parent / "scripts"

pytestmark = pytest.mark.xdist_group("megatron layers")


@pytest.fixture(scope="module")
def stock(tmp_path_factory, launch):
    project = Project(tmp_path_factory.mktemp("stock"))
    launch(project, "against_stock.py", "stock", stock=True).ok()
    assert all(result.startswith(("passed", "skipped")) for result in project.report("results.json").values())
    return project


@pytest.fixture(scope="module", params=["", "kernels*"], ids=["kernels", "no kernels"])
def compared(request, stock, launch):
    launch(
        stock,
        "against_stock.py",
        AUTOPATCH_DISABLE=request.param,
        AUTOPATCH_STRICT=1,
        AUTOPATCH_CHECK=int(not request.param),
    ).ok()
    rules = ["attention", "rms-norm", *["rotate-once"] * (Version(version("megatron-core")).minor >= 16)]
    calls = [stock.entry(f"kernels-megatron.{rule}")["calls"] for rule in rules]
    assert not any(calls) if request.param else all(calls)
    checked = {entry["rule"].partition(".")[2] for entry in stock.report()["checks"] if entry["calls"]}
    assert checked == (set() if request.param else set(rules))  # and none failed, or --strict would have stopped it
    return stock.report("results.json")


@pytest.fixture(scope="module")
def behaviour(tmp_path_factory, launch):
    project = Project(tmp_path_factory.mktemp("behaviour"))
    launch(project, "behaviour.py").ok()
    return project.report("results.json")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, launch):
    project = Project(tmp_path_factory.mktemp("ranks"))
    launch(project, "two_ranks.py", ranks=2, AUTOPATCH_SET="recompute_norm=1,recompute_norm_num_layers=1").ok()
    return [project.report(name) for name in ("results.json", "results1.json")]


@pytest.mark.parametrize("check", checks.names_in(SCRIPTS / "against_stock.py"))
def test_against_stock(compared, check):
    checks.assert_passed(compared[check])


@pytest.mark.parametrize("check", checks.names_in(SCRIPTS / "behaviour.py"))
def test_behaviour(behaviour, check):
    checks.assert_passed(behaviour[check])


@pytest.mark.parametrize("check", checks.names_in(SCRIPTS / "two_ranks.py"))
def test_on_two_ranks(two_ranks, check):
    for results in two_ranks:
        checks.assert_passed(results[check])


def test_rotary_and_swiglu_on_the_npu(project, launch, npu):
    launch(project, "pointwise.py", ranks=0, **npu.env).ok()
    assert [project.entry(f"kernels-megatron.{rule}")["calls"] for rule in ("rotary", "swiglu")] == [16, 2]
    reason = "interleaved pairs with a table for each sequence"
    assert project.report()["fallbacks"] == [{"operator": "npu_rotary_mul", "reason": reason, "calls": 4}]
