"""A short run through the code of transformers and accelerate that rules rely on, for a release between two cells."""

import pytest

from support import ROOT, SCRIPTS, torchrun

pytestmark = pytest.mark.slow


def test_kernels(project):
    project.python(ROOT / "tools/sweeps/kernels.py", "llama", "mistral", "gpt_oss", "mixtral").ok()
    for row in project.report("sweep.json").values():
        assert row["cases"] >= 3 and row["kernels"]["attention"][""]


def test_splitting(project):
    script, ways = SCRIPTS / "split_training.py", ["accelerate", "trainer"]
    project.start("runner", script, "whole.json", *ways, ranks=1).ok()
    project.start("runner", "--cp=2", "--strict", script, "split.json", *ways, ranks=2).ok()
    for way in ways:
        assert project.report("split.json")[way] == pytest.approx(project.report("whole.json")[way], rel=1e-5)


def test_splitting_layers_that_write_attention_out_or_have_a_cache_of_their_own(project):
    project.python(*torchrun(2), ROOT / "tools/sweeps/context_parallel.py", "gptj", "lfm2").ok()
    assert [row["verdict"] for row in project.report("split_sweep.json").values()] == ["matches", "partly"]


# In older releases, one indexes its rotary table by position, and the other shares keys and values through the cache.
@pytest.mark.parametrize("model_type", ["phimoe", "gemma3n_text"])
def test_a_model_is_split_rightly_or_refused(project, model_type):
    project.python(*torchrun(2), ROOT / "tools/sweeps/context_parallel.py", model_type, timeout=120)
    assert project.report("split_sweep.json")[model_type]["verdict"] in ("matches", "refused")
