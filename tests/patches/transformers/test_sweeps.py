"""Each check in these scripts is one test, on each device. The oracle is stock transformers on the CPU."""

import json
from functools import cache
from pathlib import Path

import pytest

import checks
from support import Project

SCRIPTS = Path(__file__).parent / "scripts"
CHECKS = [
    pytest.param(script, check, id=f"{script}-{check}", marks=pytest.mark.xdist_group(f"transformers {script}"))
    for script in ("attention", "losses", "recognition")
    for check in checks.names_in(SCRIPTS / f"{script}.py")
]
# One of each way to write attention, a norm, the rotary embedding or the loss. The full sweep is a command of its own.
TYPES = "llama gpt_oss deepseek_v3 gemma2 gemma3n_text cohere glm4 gptj gpt2 bert opt phi3 granite_swa llama4 mamba"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @cache
    def of(script, target):
        project = Project(tmp_path_factory.mktemp(script))
        project.python(SCRIPTS / f"{script}.py", env=target.env, timeout=600).ok()
        return project.report("results.json")

    return of


@pytest.mark.slow(target="npu", script=("attention", "losses"))
@pytest.mark.parametrize(("script", "check"), CHECKS)
def test_beside_stock(results, target, script, check):
    checks.assert_passed(results(script, target)[check])


@pytest.mark.needs("transformers>=5.20")  # the sweeps are for older ones
def test_model_types_match_stock(project, target):
    project.python(SCRIPTS / "sweep.py", "--device", target.name, *TYPES.split(), env=target.env, timeout=600).ok()
    rows = json.loads((project.folder / "sweep.json").read_text())
    stock = {
        (name, rule): sorted(filter(None, counts))
        for name, row in rows.items()
        for rule, counts in row["kernels"].items()
        if any(counts) and rule != "swiglu"
    }
    assert stock == {
        ("gemma2", "attention"): ["it uses tanh"],
        ("gemma3n_text", "rms-norm"): ["it has no weight"],
        ("cohere", "rms-norm"): ["its values or gradients differ from the standard layer's"],
    }
    assert all(row["cases"] == 4 and row["kernels"]["loss"] for row in rows.values())
    assert all({"attention", "rotary"} <= rows[name]["kernels"].keys() for name in ("llama", "glm4", "gptj"))
