"""Every parallel layout trains as stock Megatron does on one rank, and checkpoints resume."""

import math
import runpy
from pathlib import Path

import pytest

from support import Project

TABLE = runpy.run_path(str(Path(__file__).parent / "scripts/layout_table.py"))
LAYOUTS, RESUMES = TABLE["LAYOUTS"], TABLE["RESUMES"]
largest_error = TABLE["largest_error"]
# Rules against faults that raise nothing, and a layout that shows each.
SILENT_FAULTS = {
    "latent-shared-key": "mla te tensor",
    "latent-query-norm": "mla tensor",
    "split-softmax-offsets": "classic tensor",
    "expert-replicas": "moe whole experts",
    "two-stage-order": "dense interleaved",
}

pytestmark = pytest.mark.xdist_group("megatron layouts")


@pytest.fixture(scope="module")
def errors(folder, launch):
    def run(ranks, *names, **variables):
        launch(folder, "train.py", "layout", *names, ranks=ranks, **variables).ok()
        reference, found = folder.report("reference1.json"), folder.report(f"layout{ranks}.json")
        return {name: largest_error(steps, reference[LAYOUTS[name][1]]) for name, steps in found.items()}

    return run


@pytest.fixture(scope="module")
def on_two(errors, request):
    chosen = [item.callspec.params for item in request.session.items if getattr(item, "function", None) is test_layout]
    return errors(2, *(case["name"] for case in chosen if case["ranks"] == 2))


@pytest.fixture(scope="module")
def on_four(errors):
    return errors(4)


@pytest.fixture(scope="module")
def resumed(folder, launch):
    launch(folder, "train.py", "resumed", ranks=2).ok()
    return folder.report("resumed2.json")


@pytest.mark.parametrize("place", range(4))
def test_a_nan_fails_the_comparison(place):
    numbers = [math.nan if index == place else 1.0 for index in range(4)]
    steps, healthy = [numbers[:2], numbers[2:]], [[1.0, 1.0]] * 2
    assert largest_error(steps, healthy) == largest_error(healthy, steps) == math.inf


@pytest.mark.slow(ranks="4")
@pytest.mark.slow(name=("classic", "bf16 data", "bf16 te", "bf16 sequence", "moe with bias data", "mla data"))
@pytest.mark.parametrize(("name", "ranks"), [(name, layout[0]) for name, layout in LAYOUTS.items()])
def test_layout(request, name, ranks):
    found = request.getfixturevalue("on_two" if ranks == 2 else "on_four")
    assert found[name] < (0.02 if LAYOUTS[name][1] == "bf16" else 5e-6)


def test_layouts_on_the_npu(folder, launch, npu):
    names = ["moe with bias te grouped", "mla pipeline"]  # with tensor, sequence and expert parallelism
    project = Project(folder.folder / "npu")
    (project.folder / "weights").symlink_to(folder.folder / "weights")
    launch(project, "train.py", "layout", *names, ranks=2, **npu.env).ok()
    reference, found = folder.report("reference1.json"), project.report("layout2.json")
    errors = {name: largest_error(found[name], reference[LAYOUTS[name][1]]) for name in names}
    assert max(errors.values()) < (1e-5 if npu.is_fake else 1e-3), errors
    assert project.report()["device"] == "npu"


@pytest.mark.slow
def test_the_layouts_show_each_silent_fault(errors):
    # The first fault would hide the second, which shows in the same layout.
    for rules in (["latent-query-norm"], [rule for rule in SILENT_FAULTS if rule != "latent-query-norm"]):
        disabled = ",".join(f"megatron-parallel.{rule}" for rule in rules)
        found = errors(2, *(SILENT_FAULTS[rule] for rule in rules), AUTOPATCH_DISABLE=disabled)
        assert len(found) == len(rules) and all(5e-6 < error < math.inf for error in found.values()), found


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMES)
def test_resume(resumed, name):
    went_on, came_back = resumed[name]
    if RESUMES[name][2] is None:
        assert largest_error(came_back, went_on) == 0 and came_back == went_on
    else:
        assert largest_error(came_back, went_on) < 5e-6
