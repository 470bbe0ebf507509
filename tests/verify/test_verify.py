"""autopatch verify."""

import itertools
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from autopatch.verify.search import culprits
from planted_targets import RULES as PLANTED
from support import HELPERS, clean_environment, rule

LIBRARY = """
    def activation(x): return x.tanh()
    def loss(x): return x.square().mean()
    def unused(): pass
"""
FIXES = """
    def same(original): return lambda x: original(x) + 0
    def twice_the_gradient(original): return lambda x: 2 * original(x) - original(x).detach()
    def crashes(original): return lambda x: x.no_such_operator()
    def provide(*args): return 0
"""
TRAIN = """
    import sys, torch, library

    if "unseeded" not in sys.argv:
        torch.manual_seed(0)
    model = torch.nn.Linear(40, 40).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(100):
        library.loss(library.activation(model(torch.randn(8, 40)))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def toy(project):
    return project.write({"library.py": LIBRARY, "mine.py": FIXES, "train.py": TRAIN})


def verify(project, *words, **options):
    rules = ["--rules", "rules.toml"] * project.has_rules
    return project.autopatch("verify", "--device", "cpu", *rules, *words, **options)


@pytest.mark.needs("transformers>=4.57")
def test_kernels_and_splitting_agree_with_dropout_off(project):
    result = verify(project, "--cp", 2, HELPERS / "llama.py").ok()
    rows = re.findall(r"(?m)^loss, step (\d) +(\S+) +(\S+) +(\S+) +(\S+)", result.out)
    assert [row[0] for row in rows] == ["1", "2", "3"]
    assert all(
        float(one) == pytest.approx(float(other), 1e-5) and 0 < float(error) < 1e-4 for _, one, other, _, error in rows
    )
    assert re.search(r"step time +\S+ m?s +\S+ m?s", result.out) and re.search(r"memory +\S+ MiB +\S+ MiB", result.out)
    assert all(
        words in result.out for words in ("That leaves out:\n  - dropout", "kernels-transformers.attention", "--cp 2")
    )
    assert "\n--cp 2 split: Embedding; LlamaAttention, by Ulysses on 2 ranks; LlamaDecoderLayer;" in result.out
    assert "run 2: all rules, on 2 ranks" in result.err and "run 2: step 3 of 3" in result.err


def test_a_gradient_that_clipping_hides_is_traced_to_its_rule(toy):
    wraps = [("activation", "same"), ("loss", "twice_the_gradient"), ("unused", "crashes")]
    toy.rules(*(rule(f"library.{name}", wrap=f"mine:{code}") for name, code in wraps))
    result = verify(toy, "--steps", 1, "train.py")
    assert result.status == 1 and "1.0e+00 in the gradient (the norm before clipping)" in result.out
    assert result.out.endswith('At fault: rule "toy.r2". The numbers agree with:\n  --disable toy.r2\n')
    agreed = verify(toy, "--steps", 1, "--disable", "toy.r2", "train.py").ok().out
    assert "within 1.0e-04 in the loss and 1.0e-03 in each gradient (the tolerance for float32)" in agreed
    assert "  - rules of yours that never ran: toy.r3\n" in agreed and "  - all after step 1" in agreed


@pytest.mark.slow
@pytest.mark.needs("transformers>=4.57")
@pytest.mark.parametrize("name", ["no_causality", "wrong_derivative", "mean_over_padding_too"])
def test_a_planted_fault_is_named(project, name):
    """One in the loss only on some batches, one in the gradient alone, one in the count."""
    project.rules(rule(PLANTED[name], id=name, wrap=f"planted:{name}", aliases=False))
    result = verify(project, "--keep", "kernels*", HELPERS / "llama.py")
    assert result.status == 1 and result.out.endswith(f"  --disable toy.{name}\n"), result.out


def test_a_script_that_does_not_repeat_itself_blames_no_rule(toy):
    result = verify(toy.rules(rule("library.loss", wrap="mine:same")), "-q", "train.py", "unseeded")
    assert (result.status, result.err) == (2, "") and "not repeatable" in result.out and "--disable" not in result.out


def test_a_script_that_needs_a_rule(project):
    project.write({"library.py": "", "mine.py": FIXES, "train.py": "import library; library.helper()"})
    project.rules(rule("library.helper", add="mine:provide"))
    result = verify(project, "train.py")
    assert result.status == 2 and "has no attribute 'helper'" in result.out and "--keep toy.r1" in result.out
    assert "took no optimizer step" in verify(project, "--keep", "toy", "train.py").out


@pytest.mark.slow
def test_inference_is_compared_by_its_results_and_a_crash_is_traced(toy):
    script = """
        import torch, library
        torch.manual_seed(0)
        with torch.no_grad():
            torch.nn.Linear(4, 4)(library.activation(torch.ones(4)))
    """
    toy.write({"infer.py": script}).rules(rule("library.activation", wrap="mine:same"))
    assert "no optimizer step, so 1 calls were compared" in verify(toy, "infer.py").ok().out
    result = verify(toy.rules(rule("library.activation", wrap="mine:crashes")), "infer.py")
    assert result.status == 1 and "no_such_operator" in result.out and "--disable toy.r1" in result.out


def test_the_script_is_stopped_before_its_checkpoint(toy):
    saving = TRAIN + "        try: torch.save(model.state_dict(), f'{step}.pt')\n        finally: open('after', 'w')"
    result = verify(toy.write({"train.py": saving, "0.pt": "mine"}), "train.py").ok()
    assert "all after step 1: the script was stopped, as it was about to save 0.pt" in result.out
    assert (toy.folder / "0.pt").read_text() == "mine" and not (toy.folder / "after").exists()


@pytest.mark.slow
def test_trainer_leaves_no_part_of_a_checkpoint(project):
    script = """
        import llama, transformers
        settings = transformers.TrainingArguments("out", max_steps=9, save_steps=2, report_to="none")
        rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
        transformers.Trainer(llama.build(), settings, train_dataset=rows).train()
    """
    result = verify(project.write({"main.py": script}), "main.py", env={"PYTHONPATH": HELPERS}).ok()
    assert "all after step 2: the script was stopped, as it was about to save" in result.out
    assert not list(project.folder.glob("out/*"))


@pytest.mark.slow
@pytest.mark.needs("megatron-core>=0.16")
def test_megatron_with_towers(project):
    script = HELPERS / "megatron_cases/three_towers.py"
    result = verify(project, "--cp", 2, "--set", "cp.vit=1", script).ok()
    assert "loss, step 3" in result.out and "not compared" not in result.out and "--cp 2" in result.out


@pytest.mark.parametrize(
    ("statement", "is_stopped"),
    [
        ("open('old/file', 'w').write('new'); assert open('old/file').read() == 'new'", False),
        ("open('old/file', 'ab').write(b'!'); assert open('old/file').read() == 'mine!'", False),
        ("logging.basicConfig(filename='old/file', filemode='w'); logging.error('new')", False),
        ("open('new', 'w').write('new'); os.remove('new')", False),
        ("open('new', 'w').write('new'); os.replace('new', 'old/file')", True),
        ("os.rename('old/file', 'elsewhere')", True),
        ("shutil.rmtree('old')", True),
        ("os.open('old/file', os.O_WRONLY | os.O_TRUNC)", True),
        ("subprocess.run([sys.executable, '-c', 'import os; os.remove(\"old/file\")'])", True),
    ],
)
def test_the_users_files_stay(project, statement, is_stopped):
    project.write({"old/file": "mine", "main.py": f"import logging, os, shutil, subprocess, sys\n{statement}"})
    result = verify(project, "main.py")
    assert "took no optimizer step" in result.out and ("about to change" in result.out) == is_stopped
    assert (project.folder / "old/file").read_text() == "mine"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_ranks(project, number):
    project.write({"main.py": "import os, time\nos.symlink(str(os.getpid()), 'pid')\ntime.sleep(60)"})
    command = [sys.executable, "-m", "autopatch", "verify", "-q", "main.py"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  a shell's background job ignores it
    with subprocess.Popen(command, cwd=project.folder, env=clean_environment(), preexec_fn=restore) as parent:
        while not (project.folder / "pid").is_symlink() and parent.poll() is None:
            time.sleep(0.02)
        parent.send_signal(number)
        assert parent.wait(30) == 128 + number
    assert not os.path.exists(f"/proc/{os.readlink(project.folder / 'pid')}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to run"),
        (["absent.py"], "there is no script absent.py"),
        (["--steps", "0", "fixes.py"], "--steps takes a number of steps"),
        (["--cp", "2", "--nproc-per-node", "3", "fixes.py"], "does not divide"),
        (["--keep", "kernel", "fixes.py"], 'no pack or rule is called "kernel"'),
        (["--json", "fixes.py"], '--json is an option of "autopatch doctor"'),
    ],
)
def test_a_wrong_call(project, words, message):
    result = verify(project, *words)
    assert (result.status, result.out) == (2, "") and message in result.err


def test_the_search_finds_every_set_of_culprits():
    suspects = list("abcdef")
    for guilty in (set(some) for count in range(1, 7) for some in itertools.combinations(suspects, count)):
        assert culprits(suspects, guilty.isdisjoint) == sorted(guilty)
        assert culprits(suspects, lambda on, guilty=guilty: not guilty <= set(on)) == [max(guilty)]
