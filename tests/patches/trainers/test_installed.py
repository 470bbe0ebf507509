"""Which installed code is told that CUDA is there, and the warning for a run that trains on the host all the same."""

import importlib
import sys
import textwrap

import pytest
import torch

from forks import Interpreter

PICK = 'def pick(): return "cuda" if torch.cuda.is_available() else "cpu"\n' + "def ask(): return pick() != 'cpu'\n"
PROBE = "def ask(): return torch.cuda.is_available()\n"
LOOP = "def train(loss, optimizer):\n    loss.backward()\n    optimizer.step()\n"
KERNEL = "def fast():\n    import triton\n"
# Each package's ``main.ask()`` returns what it was told.
TRAINERS = {
    "picks": {"main": PICK},
    "picks_at_import": {"main": "D = 'cuda:0' if torch.cuda.is_available() else 'cpu'\ndef ask(): return D != 'cpu'"},
    "picks_by_a_flag": {"main": PROBE, "use": "from .main import ask\nDEVICE = 'cuda' if ask() else 'cpu'"},
    "counts": {
        "main": "def ask():\n    if torch.cuda.device_count() > 0:\n        return torch.ones(1).cuda().is_cuda"
    },
    "asserts": {"main": "assert torch.cuda.is_available()\n" + PROBE},
    "exits": {"main": "if not torch.cuda.is_available():\n    raise SystemExit('no GPU')\n" + PROBE},
    "has_a_loop": {"main": PROBE, "loop": LOOP},
    "picks_beside_kernels": {"main": PICK, "kernels": KERNEL},
    "picks_in_a_file_with_kernels": {"main": PICK + KERNEL},
    "asserts_in_a_file_with_kernels": {
        "main": KERNEL + LOOP + "def ask():\n    assert torch.cuda.is_available()\n    return True"
    },
    "logs_beside_kernels": {"main": LOOP + "def ask(): return bool(torch.cuda.get_device_name())", "kernels": KERNEL},
}
LIBRARIES = {
    "probes": {"main": PROBE},
    "names_a_back_end": {"main": "def ask(): return ('cuda' if torch.cuda.is_available() else 'slow') == 'cuda'"},
    "imports": {"main": "def ask():\n    if torch.cuda.is_available():\n        import absent\n" + LOOP},
    "tests_a_tensor": {
        "main": "def ask():\n    if torch.ones(1).cuda().is_cuda:\n        from . import x\n",
        "a": PICK,
    },
    "probes_for_its_kernels": {"main": PROBE, "kernels": KERNEL, "loop": LOOP},
    "probes_and_picks": {"main": KERNEL + PICK + PROBE},
    "is_compiled": {"main": PROBE, "loop": LOOP, "ops.so": ""},
    "knows_the_npu": {"main": PICK + "def other(): return torch.npu.is_available()"},
    "refuses_import": {"main": "def f():\n    if not torch.cuda.is_available():\n        raise ImportError\n" + PROBE},
    "has_a_broken_file": {"main": PROBE, "old": "print 'cuda', torch.cuda.is_available()"},
}


def install(project, name, files):
    files = {"__init__": "", **files}
    project.write({
        f"site-packages/{name}/{file if '.' in file else file + '.py'}": "import torch\n" + textwrap.dedent(text)
        for file, text in files.items()
    })  # fmt: skip


@pytest.mark.patched(library="torch")
@pytest.mark.parametrize("name", [*TRAINERS, *LIBRARIES])
def test_a_trainer_is_told_yes_and_a_library_no(project, monkeypatch, name):
    install(project, name, {**TRAINERS, **LIBRARIES}[name])
    monkeypatch.syspath_prepend(project.folder / "site-packages")
    assert bool(importlib.import_module(f"{name}.main").ask()) == (name in TRAINERS)
    assert torch.cuda.is_available() and "absent" not in sys.modules


TRAIN = """
def train(device):
    model = torch.nn.Linear(2, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(torch.ones(2, device=device)).sum().backward()
        optimizer.step()
    print(model.weight.device)
"""
# It has kernels and only probes, so nothing in its source marks this file as a trainer's.
DOUBTFUL = TRAIN + "def main():\n    has_gpu = torch.cuda.is_available()\n    train(0 if has_gpu else 'cpu')\n" + KERNEL
PATH = "import sys; sys.path.append('site-packages')\n"
WARNING = "trains on the host"


def run(project, npu, script, *arguments, options=()):
    project.write({"main.py": script})
    return project.fork(Interpreter(npu, options, "transformers"), *arguments or ["main.py"]).ok()


def test_the_package_that_was_started_is_the_script(project, npu):
    install(project, "mine", {"cli": DOUBTFUL})
    project.write({
        "site-packages/mine-1.dist-info/METADATA": "Name: mine\nVersion: 1\n",
        "site-packages/mine-1.dist-info/entry_points.txt": "[console_scripts]\nmine-train = mine.cli:main\n",
        "bin/mine-train": PATH + "from mine.cli import main\nsys.exit(main())",
    })  # fmt: skip
    result = run(project, npu, "", "bin/mine-train")
    assert result.words == ["npu:0"] and WARNING not in result.err


def test_the_warning_names_the_line_that_was_told_no_and_its_cure_works(project, npu):
    install(project, "mine", {"cli": DOUBTFUL})
    install(project, "bystander", {"main": PROBE})
    script = (
        PATH
        + "import mine.cli, bystander.main\nmine.cli.train = lambda d, f=mine.cli.train: bystander.main.ask() or f(d)"
    )
    result = run(project, npu, script + "\nmine.cli.main()")
    assert result.words == ["cpu"] and result.err.count(WARNING) == 1
    assert "mine/cli.py:11 was told that there is no CUDA" in result.err and "cuda_visible_to=mine" in result.err


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("torch.ones(1).cuda(); train('cpu')", 'main.py:8 steps has parameters that were never moved to "cuda"'),
        (
            "import accelerate; train(accelerate.Accelerator(cpu=True).device)",
            "main.py:10 chose the host with cpu=True",
        ),
        pytest.param(
            "import lightning; train(lightning.Fabric(accelerator='cpu').device)",
            'main.py:10 chose the host with accelerator="cpu"',
            marks=[pytest.mark.needs("lightning"), pytest.mark.slow],
        ),
    ],
)
def test_the_warning_names_who_chose_the_host(project, npu, script, cause):
    result = run(project, npu, "import torch\n" + TRAIN + script)
    assert result.words == ["cpu"] and result.err.count(WARNING) == 1 and cause in result.err


def test_an_offloaded_optimizer_is_no_alarm_and_the_hooks_go(project, npu):
    script = """
        import torch
        def hooks(): return torch.autograd._engine_run_backward, torch.optim.Optimizer._optimizer_step_code
        print(*(hasattr(hook, "__wrapped__") for hook in hooks()))
        weight = torch.ones(2, device="cuda", requires_grad=True)
        weight.square().sum().backward()
        master = weight.detach().cpu()
        master.grad = weight.grad.cpu()
        torch.optim.SGD([master], 0.25).step()
        print(master[0].item(), *(hasattr(hook, "__wrapped__") for hook in hooks()))
    """
    result = run(project, npu, script)
    assert result.words == ["True", "True", "0.5", "False", "False"] and WARNING not in result.err
