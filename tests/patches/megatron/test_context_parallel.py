"""Under --cp, a script trains as it does unsplit. test_layouts.py has its own context_parallel_size with no option."""

from functools import cache

import pytest

from megatron_cases import SPLIT_IN_FOUR, SPLIT_IN_TWO, megatron
from megatron_cases.layout_table import SPLIT_LAYOUTS as LAYOUTS
from megatron_cases.layout_table import largest_error
from support import SCRIPTS

TOWERS = ["-m", "megatron_cases.three_towers"]
IN_PAIRS = ("--cp=2", "--set=cp.vit=1")
# name: (ranks, options, the parts of megatron_split.py)
LAUNCHES = {
    "2 ranks": (2, SPLIT_IN_TWO, ["layouts"]),
    "4 ranks in pairs": (4, IN_PAIRS, ["layouts", "tensor"]),
    "4 ranks": (4, SPLIT_IN_FOUR, ["reversed"]),
}
TOWERS_IMPORT = pytest.mark.needs("megatron-core>=0.16")  # before, the ViT's specs import Transformer Engine
pytestmark = pytest.mark.xdist_group("megatron split")


@pytest.fixture(scope="module")
def launched(launch):
    @cache
    def project_of(name):
        ranks, options, parts = LAUNCHES[name]
        return launch(megatron(*options), SCRIPTS / "megatron_split.py", *parts, ranks=ranks)

    return project_of


@pytest.fixture(scope="module")
def unsplit_towers(launch):
    return launch(megatron(), *TOWERS, ranks=1).report("towers.json")


@pytest.mark.slow(ranks="4")
@pytest.mark.parametrize(("name", "ranks", "model"), [(name, *layout[:2]) for name, layout in LAYOUTS.items()])
@TOWERS_IMPORT
def test_layout(reference, launched, name, ranks, model):
    found = launched("2 ranks" if ranks == 2 else "4 ranks in pairs").report("split.json")[name]
    assert largest_error(found, reference.report("reference1.json")[model]) < (0.02 if model == "bf16" else 5e-6)


@pytest.mark.slow(name="4 ranks in pairs")
@pytest.mark.parametrize(
    ("name", "case"),
    [
        *((name, "towers") for name in LAUNCHES),
        ("4 ranks in pairs", "towers with tensor parallelism"),
    ],
)
@TOWERS_IMPORT
def test_three_towers(unsplit_towers, launched, name, case):
    assert largest_error(launched(name).report("split.json")[case], unsplit_towers) < 1e-4


@TOWERS_IMPORT
def test_each_tower_has_its_own_size_in_any_build_order(launched):
    results = launched("4 ranks").report("split.json")
    # Of 10, 13 and 35 tokens, on the first rank.
    assert results["tokens"] == results["tokens in reverse"] == {"vision": 10, "audio": 7, "language": 9}


@TOWERS_IMPORT
def test_a_setting_that_matches_no_tower(launched):
    message = launched("2 ranks").report("split.json")["unmatched"]
    assert message.endswith("cp.vit matches no tower. The towers are: eyes, text.")


@pytest.mark.slow
@TOWERS_IMPORT
def test_pipeline_stages_pool_their_towers(launched):
    results = launched("4 ranks in pairs").report("split.json")
    assert results["unmatched on any stage"].endswith("cp.vit matches no tower. The towers are: stage0, stage1.")
    assert results["matched on one stage"] is None


@TOWERS_IMPORT
def test_three_towers_on_the_npu(launch, npu, unsplit_towers):
    project = launch(megatron(*IN_PAIRS, target=npu), *TOWERS, ranks=2)
    assert largest_error(project.report("towers.json"), unsplit_towers) < (1e-4 if npu.is_fake else 1e-2)
    report = project.report()
    counts = {
        (entry["rule"].removeprefix("context-parallel-megatron."), entry["layer"]): entry["fused"]
        for entry in report["layers"]
    }
    assert report["device"] == "npu"
    assert [counts["blocks", tower] for tower in ("vision_model", "audio_tower.encoder", "language_model")] == [
        0,
        20,
        20,
    ]
    assert counts["shares", "vision_model"] == counts["ends", "language_model"] == 10


@pytest.mark.needs("megatron-core<0.16")
def test_layouts_without_the_towers(reference, launch):
    names = [name for name, layout in LAYOUTS.items() if layout[0] == 2]
    project = launch(megatron("--cp=2"), "-m", "megatron_cases.train", "layout", *names, ranks=2)
    for name, found in project.report("layout2.json").items():
        model = LAYOUTS[name][1]
        assert largest_error(found, reference.report("reference1.json")[model]) < (0.02 if model == "bf16" else 5e-6), (
            name
        )
