"""Each check in these scripts is one test, on each device. The oracle is stock transformers on one CPU."""

from functools import cache
from pathlib import Path

import pytest

import checks
from support import Project, torchrun

SCRIPTS = Path(__file__).parent / "scripts"
CHECKS = [
    pytest.param(script, check, id=f"{script}-{check}", marks=pytest.mark.xdist_group(script))
    for script in ("split_models", "split_guards")
    for check in checks.names_in(SCRIPTS / f"{script}.py")
]
# One of each way to pass state between layers or to place tokens. The full sweep is a command of its own.
MATCHING = "gemma3n_text gemma4_assistant gemma2 opt gpt2 gptj bert deepseek_v32 modernbert-decoder llama4"
VERDICTS = {**dict.fromkeys(MATCHING.split(), "matches"), "lfm2": "partly", "lfm2_moe": "partly"}
VERDICTS.update(dict.fromkeys(["rwkv", "doge", "xlnet"], "refused"))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @cache
    def of(script, target):
        project = Project(tmp_path_factory.mktemp(script))
        ranks = 3 if target.name == "cpu" else 2  # three divide few lengths and few head counts
        project.python(*torchrun(ranks), SCRIPTS / f"{script}.py", env=target.env, timeout=900).ok()
        return [project.report(f"results{rank or ''}.json") for rank in range(ranks)]

    return of


@pytest.mark.slow(target="npu", script=("split_models", "split_guards"))
@pytest.mark.parametrize(("script", "check"), CHECKS)
def test_on_each_rank(results, target, script, check):
    for of_rank in results(script, target):
        checks.assert_passed(of_rank[check])


@pytest.mark.slow
def test_model_types_match_or_are_refused(project):
    project.python(*torchrun(2), SCRIPTS / "split_sweep.py", *VERDICTS, timeout=600).ok()
    verdicts = {name: row["verdict"] for name, row in project.report("split_sweep.json").items()}
    assert verdicts == VERDICTS
