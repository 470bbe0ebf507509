"""The report and the closing warnings are those of the process that trained, whatever started it."""

import sys

import pytest

from forks import Interpreter
from support import execute, rule

TRAIN = """
    import sys, torch

    def train(calls=3):
        weight = torch.ones(2, requires_grad=True)
        for _ in range(calls):
            weight.cuda().sum().backward()

    def train_as_rank(rank, store):
        torch.distributed.init_process_group("nccl", init_method=store, rank=rank, world_size=2)
        train(rank + 3)
        torch.distributed.destroy_process_group()

    if __name__ == "__main__":
        train()
"""


def calls(report, name="device-torch.tensor-cuda"):
    return next(entry["calls"] for entry in report["rules"] if entry["id"] == name)


def test_a_launcher_that_imports_torch_and_starts_the_training(project):
    launcher = "import subprocess, sys, torch; torch.ones(1).cuda(); subprocess.run([sys.executable, 'train.py'])"
    project.write({"train.py": TRAIN, "cli.py": launcher})
    project.rules(rule("torch.Tensor.backward", wrap="passes:on", device=[]))
    project.write({"passes.py": "def on(original): return lambda *args, **kwargs: original(*args, **kwargs)"})
    result = project.start("exec", "cli.py", env={"AUTOPATCH_ENABLE": "toy", "AUTOPATCH_STRICT": 1}).ok()
    assert "warning" not in result.err and result.err.count("autopatch:") == 1
    report = project.report()
    assert (report["program"], calls(report), calls(report, "toy.r1")) == ("train.py", 3, 3)


def test_a_shell_script_that_exports_after_the_training(project):
    project.write({"train.py": TRAIN, "a.py": "def f(): return 1"}).rules(rule("a.f"))
    commands = f"{sys.executable} train.py; {sys.executable} -c 'import a; a.f()'; true"
    autopatch = [sys.executable, "-m", "autopatch", "exec", "--rules=rules.toml", "--report=report.json"]
    (temporary := project.folder / "tmp").mkdir()
    execute([*autopatch, "--", "sh", "-c", commands], project.folder, env={"TMPDIR": temporary}).ok()
    assert calls(project.report()) == 3 and not list(temporary.glob("autopatch*"))
    execute([*autopatch, "--", sys.executable, "-c", "import a; a.f()"], project.folder).ok()
    assert (calls(project.report()), calls(project.report(), "toy.r1")) == (0, 1)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_ranks_that_multiprocessing_starts(project, method):
    script = f"""
        import os, torch, train
        if __name__ == "__main__":
            store = "file://" + os.path.abspath("store")
            torch.multiprocessing.start_processes(train.train_as_rank, (store,), 2, start_method={method!r})
    """
    project.write({"train.py": TRAIN, "main.py": script}).fork(Interpreter(library="torch"), "main.py").ok()
    reports = [project.report(name) for name in ("report.json", "report.1.json")]
    assert [(report["rank"], calls(report)) for report in reports] == [(0, 3), (1, 4)]


def test_a_rank_that_starts_the_other_itself_and_workers_that_run_a_model(project):
    script = """
        import multiprocessing, os, torch, train
        store = "file://" + os.path.abspath("store")
        other = multiprocessing.get_context("fork").Process(target=train.train_as_rank, args=(1, store))
        other.start()
        train.train_as_rank(0, store)
        other.join()
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: train.train(50)))
        print(os.path.exists(os.environ["AUTOPATCH_REPORT"]))
    """
    assert project.write({"train.py": TRAIN, "main.py": script}).fork(
        Interpreter(library="torch"), "main.py"
    ).words == ["False"]
    assert [calls(project.report(name)) for name in ("report.json", "report.1.json")] == [3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_lightnings_own_launch(project, strategy):
    pytest.importorskip("lightning")
    script = f"""
        import lightning, train
        def main(fabric): train.train(fabric.global_rank + 3)
        if __name__ == "__main__":
            lightning.Fabric(accelerator="cpu", devices=2, strategy={strategy!r}).launch(main)
    """
    project.write({"train.py": TRAIN}).run(script, "runner").ok()
    assert [calls(project.report(name)) for name in ("report.json", "report.1.json")] == [3, 4]
