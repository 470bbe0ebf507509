"""CUDA scripts train unedited, with the numbers of a copy that was edited for the CPU."""

import json
import os
import re
import sys
from functools import cache
from importlib.metadata import version

import pytest
from packaging.version import Version

from forks import STOCK, Interpreter
from megatron_cases import megatron
from support import MODES, ROOT, SCRIPTS, Project, execute
from targets import CPU

NO_KERNELS = {**CPU.env, "AUTOPATCH_DISABLE": "kernels*"}
EDITS_FOR_CPU = {
    r"(?m)^\s*(assert torch\.cuda|torch\.cuda\.|print\(.*torch\.cuda\.).*$": "",
    r", device_ids?=(\[rank\]|torch.device\(.*?\))": "",
    r"\.cuda\(\)": "",
    r'"cuda"': '"cpu"',
    r'"nccl"': '"gloo"',
    "tf32=True": "use_cpu=True",
    # Stock gloo can hang as the group is destroyed.
    r"(\S+\.destroy_process_group)": r'__import__("time").sleep(1); \1',
}


def edited_for_cpu(project, *scripts):
    for script in scripts:
        text = script.read_text()
        for pattern, replacement in EDITS_FOR_CPU.items():
            text = re.sub(pattern, replacement, text)
        project.write({f"edited/{script.name}": text})
    return f"edited/{scripts[0].name}"


def steps(result):
    """The numbers of every line that starts with "step"."""
    lines = [line for line in result.ok().out.splitlines() if line.startswith("step")]
    assert lines
    return [float(number) for line in lines for number in re.findall(r"\d+(?:\.\d+)?", line)]


def close_to(expected, target):
    """Kernels round in their own way, and a real accelerator's matrix products more so."""
    return pytest.approx(expected, rel=1e-5 if target.name == "cpu" or target.is_fake else 1e-3)


@pytest.fixture(scope="session")
def stock_on_two_ranks(tmp_path_factory):
    """The numbers of a script's copy for the CPU, which every device must give."""

    @cache
    def run(script, *arguments):
        project = Project(tmp_path_factory.mktemp("stock"))
        edited = edited_for_cpu(project, SCRIPTS / script, SCRIPTS / "loop.py")
        return steps(project.fork(STOCK, edited, *arguments, ranks=2))

    return run


def test_loop_is_exact_without_the_kernels(project):
    script = SCRIPTS / "loop.py"
    stock = project.python(script, "alone", env={"CUDA_VISIBLE_DEVICES": ""})
    assert stock.status == 1 and "cuda" in stock.err.lower()
    expected = steps(project.fork(STOCK, edited_for_cpu(project, script), "alone"))
    reports = []
    for mode in MODES:
        assert steps(project.start(mode, script, "alone", env=NO_KERNELS)) == expected
        reports.append(project.report())
    assert reports[0] == reports[1] == reports[2]
    assert project.entry("device-torch.module-to")["calls"] == 1
    mapping = [entry for entry in reports[0]["rules"] if entry["id"].startswith("device")]
    skipped = [entry for entry in mapping if entry["status"] not in ("applied", "waiting")]
    assert not [entry for entry in skipped if not re.search("optional|^for npu|exists already", entry["reason"])]


@pytest.mark.slow(mode=("runner", "exec"))
@pytest.mark.xdist_group("ddp")
def test_ddp(project, mode, stock_on_two_ranks):
    result = project.start(mode, SCRIPTS / "loop.py", "ddp", ranks=2, env=CPU.env)
    assert steps(result) == close_to(stock_on_two_ranks("loop.py", "ddp"), CPU)
    assert result.err.count("autopatch:") == 1
    assert [project.report(name)["rank"] for name in ("report.json", "report.1.json")] == [0, 1]


@pytest.mark.slow(target="npu")
@pytest.mark.xdist_group("fsdp2")
def test_fsdp2(project, target, stock_on_two_ranks):
    result = project.fork(Interpreter(target), SCRIPTS / "loop.py", "fsdp2", ranks=2)
    # Before torch 2.9, stock FSDP2 on gloo sums the gradients that it should average.
    way = "fsdp2" if Version(version("torch")) >= Version("2.9") else "ddp"
    assert steps(result) == close_to(stock_on_two_ranks("loop.py", way), target)
    assert project.report()["device"] == target.name


@pytest.mark.slow
def test_trainer_in_bf16_is_exact_without_the_kernels(project):
    edited = edited_for_cpu(project, SCRIPTS / "trainer.py", SCRIPTS / "loop.py")
    expected = steps(project.fork(STOCK, edited, 1, "bf16"))
    assert steps(project.start("runner", SCRIPTS / "trainer.py", 2, "bf16", env=NO_KERNELS)) == expected * 2


@pytest.mark.xdist_group("trainer")
def test_trainer_trains_and_resumes_on_two_ranks(project, target, stock_on_two_ranks):
    expected = stock_on_two_ranks("trainer.py", 1, "fp32")
    assert expected[0] == 2  # the ranks that Trainer sees
    result = project.fork(Interpreter(target), SCRIPTS / "trainer.py", 2, "fp32", ranks=2)
    assert steps(result) == close_to(expected * 2, target)


def test_accelerate_launch(project):
    script = """
        import torch
        from accelerate import Accelerator, InitProcessGroupKwargs
        accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=[InitProcessGroupKwargs(backend="nccl")])
        total = accelerator.reduce(torch.tensor(accelerator.process_index + 1, device="cuda"), "sum")
        accelerator.print(accelerator.device.type, torch.distributed.get_backend(), total.item())
        accelerator.end_training()
    """
    project.write({"main.py": script})
    accelerate = os.path.join(os.path.dirname(sys.executable), "accelerate")
    options = ["--multi_gpu", "--num_processes=2", "--main_process_port=0", "--main_process_ip=127.0.0.1"]
    result = execute([accelerate, "launch", *options, "-m", "autopatch", "--device", "cpu", "main.py"], project.folder)
    assert result.words[-3:] == ["cpu", "gloo", "3"]
    assert result.err.count("autopatch: device") == 1


def test_megatron_matches_a_float64_formula(project):
    result = project.fork(megatron(), SCRIPTS / "gpt.py", ranks=1)
    measured, expected, streams_are_apart = json.loads(result.ok().out.splitlines()[-1])
    assert measured == pytest.approx(expected, rel=1e-5)
    assert streams_are_apart and "RNG state changed" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["destroy", "just end"])
def test_gloo_job_exits_cleanly_thirty_times(project, ending):
    result = project.start("runner", SCRIPTS / "exits.py", 30, ending, env=CPU.env, timeout=600).ok()
    assert result.out.rpartition("statuses")[2].split() == ["0"] * 60


def test_example_fine_tunes_the_pretrained_model(project):
    example = ROOT / "examples/train.py"
    result = project.start("runner", example, env=CPU.env, timeout=900)
    assert "after: The night train to the coast leaves from platform nineteen." in result.ok().out
    expected = steps(project.fork(STOCK, edited_for_cpu(project, example), "--steps=3", timeout=900))
    assert steps(result)[: len(expected)] == pytest.approx(expected, rel=1e-5, abs=1e-5)
