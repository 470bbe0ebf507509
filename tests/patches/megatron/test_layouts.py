"""Every parallel layout trains as stock Megatron does on one rank, and checkpoints resume."""

import math
from functools import cache
from importlib.metadata import version

import pytest

from megatron_cases import megatron
from megatron_cases.layout_table import LAYOUTS, RESUMES, largest_error

TRAIN = ["-m", "megatron_cases.train"]
# Rules against faults that raise nothing, and a layout that shows each.
SILENT_FAULTS = {
    "latent-shared-key": "mla te tensor",
    "latent-query-norm": "mla tensor",
    "split-softmax-offsets": "classic tensor",
    "expert-replicas": "moe whole experts",
    "two-stage-order": "dense interleaved",
}

pytestmark = pytest.mark.xdist_group("megatron layouts")


def selected(request, test):
    """The names of the selected cases of a test. They share one launch, as new groups are slow to make."""
    return [item.callspec.params["name"] for item in request.session.items if getattr(item, "function", None) is test]


@pytest.fixture(scope="module")
def errors(reference, launch):
    @cache
    def run(interpreter, ranks, *names):
        project = launch(interpreter, *TRAIN, "layout", *names, ranks=ranks)
        assert project.report()["device"] == interpreter.target.name
        expected, found = reference.report("reference1.json"), project.report(f"layout{ranks}.json")
        return {name: largest_error(found[name], expected[LAYOUTS[name][1]]) for name in names}

    return run


@pytest.fixture(scope="module")
def resumed(request, launch):
    if version("megatron-core").startswith("0.12.") and version("torch").startswith(("2.9.", "2.10.")):
        pytest.skip("this torch drops the metadata that this megatron-core needs to load a distributed optimizer")
    return launch(megatron(), *TRAIN, "resumed", *selected(request, test_resume), ranks=2).report("resumed2.json")


@pytest.mark.parametrize("place", range(4))
def test_a_nan_fails_the_comparison(place):
    numbers = [math.nan if index == place else 1.0 for index in range(4)]
    steps, healthy = [numbers[:2], numbers[2:]], [[1.0, 1.0]] * 2
    assert largest_error(steps, healthy) == largest_error(healthy, steps) == math.inf


@pytest.mark.slow(ranks="4")
@pytest.mark.slow(name=("classic", "bf16 data", "bf16 te", "bf16 sequence", "moe with bias data", "mla data"))
@pytest.mark.parametrize(("name", "ranks"), [(name, layout[0]) for name, layout in LAYOUTS.items()])
def test_layout(request, errors, name, ranks):
    found = errors(megatron(), ranks, *(one for one in selected(request, test_layout) if LAYOUTS[one][0] == ranks))
    assert found[name] < (0.02 if LAYOUTS[name][1] == "bf16" else 5e-6)


def test_layouts_on_the_npu(errors, npu):
    names = ["moe with bias te grouped", "mla pipeline"]  # with tensor, sequence and expert parallelism
    names.append("dense interleaved overlapped")  # it sends while a receive is under way
    found = errors(megatron(target=npu), 2, *names)
    assert max(found.values()) < (1e-5 if npu.is_fake else 1e-3), found


@pytest.mark.slow
def test_the_layouts_show_each_silent_fault(errors):
    # The first fault would hide the second, which shows in the same layout.
    for rules in (["latent-query-norm"], [rule for rule in SILENT_FAULTS if rule != "latent-query-norm"]):
        disabled = ",".join(f"megatron-parallel.{rule}" for rule in rules)
        found = errors(megatron(f"--disable={disabled}"), 2, *(SILENT_FAULTS[rule] for rule in rules))
        assert len(found) == len(rules) and all(5e-6 < error < math.inf for error in found.values()), found


@pytest.mark.slow(name=tuple(name for name in RESUMES if name != "sharded optimizer"))
@pytest.mark.parametrize("name", RESUMES)
def test_resume(resumed, name):
    went_on, came_back = resumed[name]
    if RESUMES[name][2] is None:
        assert largest_error(came_back, went_on) == 0 and came_back == went_on
    else:
        assert largest_error(came_back, went_on) < 5e-6
