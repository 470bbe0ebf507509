"""tools/launch_scripts must change only sizes and paths, and pass only a run that trains as one rank does."""

import math
import random
import subprocess
import sys
from dataclasses import dataclass, field

import pytest

from launch_scripts import comparison, configurations, page, runner, shrink
from launch_scripts.runner import Job, Outcome, read_cause, read_steps
from launch_scripts.verdicts import training_fault

FALLING = [6.0, 5.9, 5.8, 5.7, 5.6, 5.5]
SIZES = {f"--{kind}-parallel-size" for kind in ("tensor-model", "pipeline-model", "context", "expert-model")}
FLAGS = {
    "--num-layers": ["24"], "--hidden-size": ["4096"], "--micro-batch-size": ["4"], "--global-batch-size": ["512"],
    "--train-iters": ["100"], "--data-path": ["${DATA_PATH}/text"], "--lr": ["0.00015"], "--bf16": [],
    "--hidden-dropout": ["0.1"], "--tensor-model-parallel-size": ["4"], "--sequence-parallel": [],
}  # fmt: skip


def logged(losses, norm=2.0, more=""):
    """The outcome of a run whose log is in Megatron's format, which leaves out a loss that is NaN."""
    lines = [
        f" [2026-01-01 00:00:00] iteration {step:8}/{len(losses):8} | consumed samples: {4 * step:12} |"
        + f" lm loss: {loss:.6E} |" * (not math.isnan(loss))
        + f"{more} grad norm: {norm:.3f} | number of skipped iterations:   0 | number of nan iterations:   0 |"
        for step, loss in enumerate(losses, 1)
    ]
    return Outcome(None, read_steps("\n".join(lines)), "results/run", "code")


def test_a_falling_loss_passes():
    assert logged(FALLING).series() == FALLING
    assert training_fault(logged(FALLING)) is None


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (logged([*FALLING[:3], math.nan, *FALLING[4:]]), "lm loss is not finite"),
        (logged([math.inf, *FALLING[1:]]), "lm loss is not finite"),
        (logged(FALLING, norm=math.nan), "grad norm is not finite"),
        (logged(FALLING, more=" sop loss: NAN |"), "sop loss is not finite"),
        (logged([6.0] * 6), "does not fall"),
        (logged([6.0, 6.02, 6.01, 5.98, 6.0, 5.97]), "does not fall"),  # the noise of batches
        (logged(FALLING[::-1]), "does not fall"),
        (logged(FALLING[:2]), "only 2 steps"),
        (logged([]), "only 0 steps"),
        (Outcome("ValueError: no", logged(FALLING).steps, "", ""), "ValueError: no"),
    ],
)
def test_a_run_that_does_not_train_fails(outcome, cause):
    assert cause in training_fault(outcome)


def test_skipped_steps_do_not_count():
    steps = [step | {"number of skipped iterations": 1} for step in logged(FALLING).steps]
    assert "only 0 steps" in training_fault(Outcome(None, steps, "", ""))


@dataclass
class Recorded:
    """Answers as a runner would, with one outcome for the layout and another for one rank."""

    layout: Outcome
    jobs: list = field(default_factory=list)

    def run(self, job, keep=None):
        self.jobs.append(job)
        return self.layout if job.ranks > 1 else logged(FALLING[:3])


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (logged([6.0, 5.9, 5.81]), "lm loss differs"),
        (logged(FALLING[:3], norm=2.05), "grad norm differs"),
        (logged(FALLING[:3], more=" z_loss: 1.0E+00 |"), "z_loss differs"),
        (logged(FALLING[:4]), "differs"),
        (logged([6.0, math.nan, 5.8]), "not finite"),
        (logged(FALLING[:2]), "only 2 steps"),
    ],
)
def test_a_layout_that_differs_from_one_rank_fails(outcome, cause):
    assert cause in comparison.compare(Recorded(outcome), shrink.shrink(Job("gpt.py", FLAGS, 8))).fault


def test_the_layout_keeps_its_parallelism_and_the_reference_has_none():
    recorded = Recorded(logged([6.0, 5.9, 5.8001]))
    result = comparison.compare(recorded, shrink.shrink(Job("gpt.py", FLAGS, 8)))
    assert result.fault is None and result.loss == pytest.approx(1e-4 / 5.8001)
    *_, alone, layout = recorded.jobs
    assert (alone.ranks, layout.ranks) == (1, 2)
    only_in_layout = layout.flags.keys() - alone.flags.keys()
    assert only_in_layout == {"--tensor-model-parallel-size", "--sequence-parallel", "--ckpt-format"}
    assert alone.flags["--pretrained-checkpoint"] == layout.flags["--pretrained-checkpoint"]


def test_megatrons_fsdp_is_compared_too():
    class OnlyFsdpDiffers:
        def run(self, job, keep=None):
            return logged(FALLING[:3], norm=3.0 if "--use-megatron-fsdp" in job.flags else 2.0)

    job = shrink.shrink(Job("gpt.py", FLAGS | {"--use-megatron-fsdp": []}, 8))
    assert "grad norm differs" in comparison.compare(OnlyFsdpDiffers(), job).fault


def test_shrinking_drops_no_flag_and_fits_the_ranks():
    draws = random.Random(0)
    choices = {
        "--use-distributed-optimizer": [], "--num-layers-per-virtual-pipeline-stage": ["2"], "--fp16": [],
        "--expert-tensor-parallel-size": ["1"], "--swiglu": [], "--moe-token-dispatcher-type": ["flex"],
    }  # fmt: skip
    counts = {"--num-layers", "--global-batch-size", "--train-iters"}
    for _ in range(300):
        given = FLAGS | {size: [draws.choice("1248")] for size in sorted(SIZES)}
        given |= dict(draws.sample(sorted(choices.items()), 3))
        job = shrink.shrink(Job("gpt.py", given, 4096))
        assert job.flags.keys() == given.keys() | {"--num-workers", "--log-interval"}
        assert {flag for flag in given if job.flags[flag] != given[flag]} <= {*shrink.AT_MOST, *shrink.PATHS, *counts}
        dense = math.prod(shrink.number(job.flags, size) for size in SIZES - {"--expert-model-parallel-size"})
        assert 2 <= job.ranks <= shrink.MOST_RANKS and job.ranks % dense == 0


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", "TP2"),
        ("--pipeline-model-parallel-size=4", "TP2 PP2"),
        ("--use-distributed-optimizer", "TP2 DP2"),
        ("--pipeline-model-parallel-size=2 --context-parallel-size=2", "TP2 CP2"),
        (
            "--pipeline-model-parallel-size=2 --context-parallel-size=2 --num-virtual-stages-per-pipeline-rank=2",
            "PP2 CP2",
        ),
        ("--use-distributed-optimizer --num-distributed-optimizer-instances=2", "DP4"),
    ],
)
def test_what_is_given_up_to_fit_four_ranks(more, expected):
    flags = FLAGS | {flag: values for flag, *values in (word.split("=") for word in more.split())}
    assert shrink.layout(shrink.shrink(Job("gpt.py", flags, 64))) == expected


def test_configurations_are_read_as_upstreams_harness_reads_them(tmp_path):
    texts = {
        "gpt/a": "ENV_VARS:\n  A: 1\nMODEL_ARGS:\n  --bf16: true\n  --sizes: '[2 2]'\n  --layout: Et\\\\|tL\n",
        "moe/b": "MODEL_ARGS:\n  --fp8-format: hybrid\n",
        "t5/c": "MODE: inference\nMODEL_ARGS:\n  --bf16: true\n",
    }
    for name, text in texts.items():
        folder = tmp_path / "tests/functional_tests/test_cases" / name
        folder.mkdir(parents=True)
        (folder / "model_config.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    found = configurations.load(tmp_path)
    flags = {"--bf16": [], "--sizes": ["2", "2"], "--layout": ["Et|tL"]}
    assert found[0].job == Job("pretrain_gpt.py", flags, 8, {"A": "1"})
    assert [one.exclusion for one in found] == [None, "need FP8", "are inference"]


def test_the_cause_is_not_a_neighbours_lost_connection():
    log = "[rank1]: ValueError: no /some/long/file.txt\n[rank0]: RuntimeError: Connection closed by peer\n"
    assert read_cause(log) == "ValueError: no .../file.txt"
    refusal = "autopatch.base.errors.AutopatchError: these cannot run:\n  --a needs b.\nTraceback"
    assert read_cause(refusal) == "AutopatchError: these cannot run: --a needs b."


def test_only_a_jobs_own_processes_are_ended(tmp_path):
    (folder := tmp_path / "job").mkdir()
    left, other = (
        subprocess.Popen([sys.executable, "-c", "input()"], cwd=cwd, stdin=subprocess.PIPE)
        for cwd in (folder, tmp_path)
    )
    with left, other:
        runner._end_leftovers(folder)
        assert left.wait(10) == -9
        other.communicate(b"\n", timeout=30)
        assert other.returncode == 0


def test_a_section_replaces_only_itself(tmp_path):
    (file := tmp_path / "page.md").write_text("before\n<!-- begin a -->\nold\n<!-- end a -->\nafter\n")
    page.write(file, [page.Section("a", "Summary.", page.table(["x"], [["t|L"]]), True)])
    assert file.read_text() == "before\n<!-- begin a -->\nSummary.\n\n| x |\n|---|\n| t\\|L |\n<!-- end a -->\nafter\n"
