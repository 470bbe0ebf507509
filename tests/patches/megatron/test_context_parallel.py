"""Under --cp, a script trains as it does unsplit. test_layouts.py has its own context_parallel_size with no option."""

import runpy
from pathlib import Path

import pytest

import checks
from support import Project

SCRIPTS = Path(__file__).parent / "scripts"
TABLE = runpy.run_path(str(SCRIPTS / "layout_table.py"))
LAYOUTS, largest_error = TABLE["SPLIT_LAYOUTS"], TABLE["largest_error"]
CHECKS = checks.names_in(SCRIPTS / "split_checks.py")
ON_FOUR = [name for name in CHECKS if name.endswith(("head_counts", "packed_sequences", "one_layer", "caught"))]
# name: (ranks, --cp, --set, --disable, the parts of split.py)
LAUNCHES = {
    "2 ranks": (2, 2, "cp.vit=1", "kernels*", ["layouts", *CHECKS]),
    "4 ranks in pairs": (4, 2, "cp.vit=1", "", ["layouts", "tensor"]),
    "4 ranks": (4, 4, "cp.vit=1,cp.audio=2", "", ["reversed", *ON_FOUR]),
}

TOWERS_IMPORT = pytest.mark.needs("megatron-core>=0.16")  # before, the ViT's specs import Transformer Engine
pytestmark = pytest.mark.xdist_group("megatron layouts")


@pytest.fixture(scope="module")
def launched(folder, launch):
    projects = {}

    def project_of(name):
        if name not in projects:
            ranks, size, settings, disabled, parts = LAUNCHES[name]
            projects[name] = project = Project(folder.folder / name)
            (project.folder / "weights").symlink_to(folder.folder / "weights")
            variables = {"AUTOPATCH_CP": size, "AUTOPATCH_SET": settings, "AUTOPATCH_DISABLE": disabled}
            launch(project, "split.py", *parts, ranks=ranks, **variables).ok()
        return projects[name]

    return project_of


@pytest.fixture(scope="module")
def unsplit_towers(folder, launch):
    launch(folder, "three_towers.py", ranks=1).ok()
    return folder.report("towers.json")


@pytest.mark.slow(ranks="4")
@pytest.mark.parametrize(("name", "ranks", "model"), [(name, *layout[:2]) for name, layout in LAYOUTS.items()])
@TOWERS_IMPORT
def test_layout(folder, launched, name, ranks, model):
    found = launched("2 ranks" if ranks == 2 else "4 ranks in pairs").report("split.json")[name]
    assert largest_error(found, folder.report("reference1.json")[model]) < (0.02 if model == "bf16" else 5e-6)


@pytest.mark.parametrize(
    ("name", "check"), [(name, part) for name in LAUNCHES for part in LAUNCHES[name][4] if part in CHECKS]
)
@TOWERS_IMPORT
def test_beside_the_unsplit_model(launched, name, check):
    for rank in range(LAUNCHES[name][0]):
        checks.assert_passed(launched(name).report(f"results{rank or ''}.json")[check])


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
def test_three_towers_on_the_npu(project, launch, npu, unsplit_towers):
    launch(project, "three_towers.py", ranks=2, AUTOPATCH_CP=2, AUTOPATCH_SET="cp.vit=1", **npu.env).ok()
    assert largest_error(project.report("towers.json"), unsplit_towers) < (1e-4 if npu.is_fake else 1e-2)
    report = project.report()
    split = {entry["layer"]: entry["fused"] for entry in report["layers"] if entry["rule"].startswith("context")}
    assert (report["device"], split) == ("npu", {"vision_model": 0, "audio_tower.encoder": 20, "language_model": 20})


@pytest.mark.needs("megatron-core<0.16")
def test_layouts_without_the_towers(folder, launch):
    names = [name for name, layout in LAYOUTS.items() if layout[0] == 2]
    launch(folder, "train.py", "layout", *names, ranks=2, AUTOPATCH_CP=2).ok()
    for name, found in folder.report("layout2.json").items():
        model = LAYOUTS[name][1]
        assert largest_error(found, folder.report("reference1.json")[model]) < (0.02 if model == "bf16" else 5e-6), name
