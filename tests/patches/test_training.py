"""CUDA scripts train unedited, with the numbers of a copy that was edited for the CPU."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from support import MODES, ROOT, execute, torchrun

SCRIPTS = Path(__file__).parent / "scripts"
CPU = {"AUTOPATCH_DEVICE": "cpu"}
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
    lines = [line for line in result.ok().out.splitlines() if line.startswith("step")]
    assert lines
    return lines


def test_loop(project):
    script = SCRIPTS / "loop.py"
    stock = project.python(script, "alone", env={"CUDA_VISIBLE_DEVICES": ""})
    assert stock.status == 1 and "cuda" in stock.err.lower()
    expected = steps(project.python(edited_for_cpu(project, script), "alone"))
    reports = []
    for mode in MODES:
        assert steps(project.start(mode, script, "alone", env=CPU)) == expected
        reports.append(project.report())
    assert reports[0] == reports[1] == reports[2]
    assert project.entry("device-torch.module-to")["calls"] == 1
    assert {entry["status"] for entry in reports[0]["rules"]} <= {"applied", "waiting"}


@pytest.mark.parametrize(("layout", "modes"), [("ddp", MODES), ("fsdp2", MODES[:1])])
def test_loop_on_two_ranks(project, layout, modes):
    script = SCRIPTS / "loop.py"
    edited = edited_for_cpu(project, script)
    expected = steps(project.python(*torchrun(2), edited, layout))
    for mode in modes:
        result = project.start(mode, script, layout, ranks=2, env=CPU)
        assert steps(result) == expected
        assert result.err.count("autopatch:") == 1
        for rank, name in enumerate(["report.json", "report.1.json"]):
            assert project.report(name)["rank"] == rank
            (project.folder / name).unlink()


@pytest.mark.parametrize("ranks", [0, 2])
def test_trainer_trains_and_resumes(project, ranks):
    edited = edited_for_cpu(project, SCRIPTS / "trainer.py", SCRIPTS / "loop.py")
    expected = steps(project.python(*(torchrun(ranks) if ranks else []), edited, 1))
    assert expected[0].split()[1] == str(ranks or 1)
    assert steps(project.start("runner", SCRIPTS / "trainer.py", 2, ranks=ranks, env=CPU)) == expected * 2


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
    assert result.words == ["cpu", "gloo", "3"]
    assert result.err.count("autopatch: device") == 1 and "no fp16" in result.err


def test_megatron_matches_a_float64_formula(project):
    result = project.start("runner", SCRIPTS / "gpt.py", ranks=1, env=CPU, timeout=600)
    measured, expected, streams_are_apart = json.loads(result.ok().out.splitlines()[-1])
    assert measured == pytest.approx(expected, rel=1e-5)
    assert streams_are_apart and "RNG state changed" not in result.err


@pytest.mark.parametrize("ending", ["destroy", "just end"])
def test_gloo_job_exits_cleanly_thirty_times(project, ending):
    assert project.start("runner", SCRIPTS / "exits.py", 30, ending, env=CPU, timeout=600).words == ["0"] * 60


def test_example_fine_tunes_the_pretrained_model(project):
    example = ROOT / "examples/train.py"
    result = project.start("runner", example, env=CPU, timeout=900)
    assert "after: The night train to the coast leaves from platform nineteen." in result.ok().out
    assert steps(result)[:3] == steps(project.python(edited_for_cpu(project, example), "--steps=3", timeout=900))
