"""--cp and the sizes of towers, before any library loads."""

import pytest

SHOW = "import autopatch; status = autopatch.status(); print(status['cp'], status['settings'].get('cp.vit'))"


def ranks(world, here=None):
    return {"RANK": 0, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": here or world}


@pytest.mark.parametrize(
    ("variables", "cause", "command"),
    [
        ({}, "no launcher", "torchrun --nproc-per-node 4"),
        (ranks(1), "does not divide the world size, 1", "torchrun --nproc-per-node 4"),
        (ranks(6), "(1, 2, 3, 6)", "torchrun --nproc-per-node 8"),
        (ranks(6, here=3), "does not divide the world size, 6", "torchrun --nnodes 2 --nproc-per-node 4"),
    ],
)
def test_too_few_ranks_get_the_right_command(project, variables, cause, command):
    result = project.autopatch("--cp", "4", "-c", "print('ran')", "--lr", "1", env=variables)
    assert (result.status, result.out) == (2, "") and cause in result.err
    assert f"""{command} -m autopatch --cp 4 -c 'print('"'"'ran'"'"')' --lr 1\n""" in result.err


@pytest.mark.parametrize(
    ("flags", "variables", "phrase"),
    [
        *((["--cp", size], {}, "--cp takes a number of ranks") for size in ("0", "-2", "two", "1.5", "", "²")),
        ([], {"AUTOPATCH_CP": "x"}, "AUTOPATCH_CP takes a number of ranks"),
        (["--cp", "4", "--set", "cp.vit=3"], {}, "must divide --cp, which is 4"),
        (["--cp", "4", "--set", "cp.vit=0"], {}, "1 leaves the tower whole"),
        (["--set", "cp.audio=2"], {}, "Give --cp 2"),
        (["--cp", "4", "--set", "cp.vit=one"], {}, "must be of type int"),
    ],
)
def test_bad_sizes(project, flags, variables, phrase):
    result = project.autopatch(*flags, "-c", "print('ran')", env={**ranks(4), **variables})
    assert (result.status, result.out) == (2, "") and phrase in result.err


def test_option_beats_variable_beats_file(project):
    project.write({"sizes.toml": 'format = 1\n[settings]\ncp = 8\n"cp.vit" = 2\n'})
    for flags, variables, size in [
        ([], {}, "8"),
        ([], {"AUTOPATCH_CP": 4}, "4"),
        (["--context-parallel-size=2"], {"AUTOPATCH_CP": 4}, "2"),
    ]:
        result = project.autopatch("--rules", "sizes.toml", *flags, "-c", SHOW, env={**ranks(8), **variables})
        assert result.words == [size, "2"]


def test_the_packs_are_on_only_above_one(project):
    off = "needs --cp above 1"
    assert off in project.autopatch("explain", "--cp", "1", "context-parallel-torch").ok().out
    assert off not in project.autopatch("explain", "--cp", "2", "context-parallel-torch").ok().out


def test_a_run_that_splits_nothing_says_so(project):
    assert "--cp 2 split no sequence" in project.autopatch("--cp", "2", "-c", "import torch", env=ranks(2)).ok().err
