"""The gallery's harness must pass only a program that really trains, on the chosen device, as its reference does."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gallery import page, programs
from gallery.environments import Environment
from gallery.programs import Checkout, Program, Reference
from gallery.runner import Runner
from gallery.verdicts import Run, Step, Verdict, judge

SCRIPT = """
import torch

model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(torch.randn(8, 4, device="cuda")), torch.ones(8, 1).cuda()).backward()
    optimizer.step()
"""
PROGRAM = Program(
    name="toy",
    project="ours",
    uses="SGD",
    environment=Environment("none", []),
    command="python train.py",
    steps=3,
    checkout=Checkout("toy", "0000000", ["*.py"]),
    reference=Reference("edited", edits=[["train.py", r'\.cuda\(\)|, device="cuda"', ""]]),
)
STEPS = [Step([loss], ["cpu"], changed=True, finite=True) for loss in (3.0, 2.0, 1.0)]
GOOD = Run(None, {0: STEPS, 1: STEPS})


def with_middle_step(**changes):
    return Run(None, {0: STEPS, 1: [STEPS[0], replace(STEPS[1], **changes), STEPS[2]]})


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (replace(GOOD, error="exit status 1"), "exit status 1"),
        (Run(None, {}), "on 0 of 2 ranks"),
        (Run(None, {0: STEPS}), "on 1 of 2 ranks"),
        (Run(None, {0: STEPS, 1: STEPS[:2]}), "2 of 3 steps"),
        (with_middle_step(devices=["cpu", "npu"]), "trained on cpu and npu"),
        (with_middle_step(losses=[math.nan]), "not finite"),
        (with_middle_step(losses=[math.inf]), "not finite"),
        (with_middle_step(finite=False), "not finite"),
        (with_middle_step(losses=[]), "without a loss"),
        (with_middle_step(changed=False), "changed no weight"),
        (with_middle_step(losses=[2.001]), "differ by 3.3e-04"),
        (with_middle_step(losses=[2.0, 0.0]), "backward passes"),
    ],
)
def test_a_fault_in_the_run_or_in_its_reference_fails(run, cause):
    program = replace(PROGRAM, ranks=2)
    for verdict in (judge(program, "cpu", run, GOOD), judge(program, "cpu", GOOD, run)):
        assert not verdict.passed and cause in verdict.detail


def test_what_passes():
    program = replace(PROGRAM, ranks=2)
    assert judge(program, "cpu", GOOD, GOOD) == Verdict(True, "matches exactly")
    assert judge(program, "cpu", with_middle_step(losses=[2.00003]), GOOD) == Verdict(True, "matches, 1e-05")
    assert judge(program, "cpu", GOOD, None) == Verdict(True, "trains")
    assert judge(program, "npu", GOOD, None) == Verdict(False, "rank 0 trained on cpu")


@pytest.fixture
def runner(tmp_path):
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout/train.py").write_text(SCRIPT)
    return Runner(PROGRAM, Path(sys.executable), tmp_path / "runs", tmp_path, tmp_path / "checkout", timeout=120)


def with_planted_fault(runner, factor):
    """Multiplies the gradient of the loss by ``factor``, and leaves the loss as it is."""
    rules = runner.data / "fault.toml"
    rules.write_text(
        'format = 1\n[pack]\nname = "fault"\n'
        '[[rule]]\nid = "loss"\ntarget = "torch.nn.functional.mse_loss"\nwrap = "fault:wrap"\n'
    )
    rules.with_suffix(".py").write_text(
        "def wrap(original):\n"
        "    def mse_loss(*args):\n"
        "        loss = original(*args)\n"
        f"        loss.register_hook(lambda gradient: gradient * float('{factor}'))\n"
        "        return loss\n"
        "    return mse_loss\n"
    )
    return replace(runner, rules=[rules])


def test_a_real_run_matches_until_a_fault_is_planted(runner):
    reference = runner.reference()
    assert judge(PROGRAM, "cpu", runner.on_device("cpu"), reference) == Verdict(True, "matches exactly")
    assert "differ by" in judge(PROGRAM, "cpu", with_planted_fault(runner, 1.01).on_device("cpu"), reference).detail

    # The reference is kept, until the program changes. The checkout itself is never written.
    assert replace(runner, timeout=0).reference() == reference
    assert [(file.name, file.read_text()) for file in runner.checkout.iterdir()] == [("train.py", SCRIPT)]
    (runner.checkout / "train.py").write_text("")
    assert "train.py has no" in runner.reference().error


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "cause"), [(math.nan, "not finite"), (0, "changed no weight")])
def test_a_real_run_with_a_useless_gradient_fails(runner, factor, cause):
    assert cause in judge(PROGRAM, "cpu", with_planted_fault(runner, factor).on_device("cpu"), None).detail


@pytest.mark.slow
@pytest.mark.usefixtures("fake_npu")
def test_a_real_run_on_the_npu_matches_unless_it_stays_on_the_host(runner):
    reference = runner.reference()
    assert judge(PROGRAM, "npu", runner.on_device("npu"), reference).passed
    (runner.checkout / "train.py").write_text(SCRIPT.replace(".cuda()", "").replace('"cuda"', '"cpu"'))
    assert judge(PROGRAM, "npu", runner.on_device("npu"), reference) == Verdict(False, "rank 0 trained on cpu")


@pytest.mark.parametrize(
    ("command", "timeout", "cause"),
    [
        ("true", 60, "an optimizer stepped on 0 of 1 ranks"),
        ("false", 60, "exit status 1"),
        ("python -c 'import nothing'", 60, "ModuleNotFoundError: No module named 'nothing'"),
        ("sleep 60", 0.1, "it did not end in 0.1 s"),
    ],
)
def test_a_command_that_does_not_train_fails(runner, command, timeout, cause):
    run = replace(runner, program=replace(PROGRAM, command=command), timeout=timeout).on_device("cpu")
    assert judge(PROGRAM, "cpu", run, None) == Verdict(False, cause)


def test_the_table_shows_failures_and_keeps_the_results_that_were_not_rerun(tmp_path):
    file, both = tmp_path / "page.md", [PROGRAM, replace(PROGRAM, name="other")]
    file.write_text("Before.\n\n| Program |\n\nAfter.\n")
    page.write(file, both, {("toy", "cpu"): Verdict(True, "trains"), ("toy", "npu"): Verdict(True, "trains")})
    page.write(file, both, {("toy", "npu"): Verdict(False, "a | b")})
    lines = file.read_text().splitlines()
    assert lines[4].endswith("| trains | **fails**: a / b |") and lines[5].endswith("| not run | not run |")
    assert lines[6:] == ["", "Of 2 programs, 1 pass on the CPU and 0 on the fake NPU.", "", "After."]


def test_each_reference_changes_options_that_its_program_has():
    for program in programs.load().values():
        if program.reference and program.reference.options:
            assert program.with_cpu_options() != program
