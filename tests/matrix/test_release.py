"""A short run through the code of transformers and accelerate that rules rely on, for a release between two cells."""

import pytest

from support import ROOT, SCRIPTS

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
