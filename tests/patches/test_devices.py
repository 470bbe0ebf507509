"""Choosing the device, and the NPU target against the stand-in in tests/stand_in."""

import json
import os

import pytest

from support import ROOT, rule

STAND_IN = str(ROOT / "tests/stand_in")
without_accelerator = pytest.mark.skipif(
    any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd", "/dev/davinci_manager"])), reason="has an accelerator"
)


@without_accelerator
@pytest.mark.parametrize(
    ("device", "variables", "says"),
    [
        ("npu", {}, "torch_npu is not installed"),
        ("npu", {"PYTHONPATH": STAND_IN, "STAND_IN_NPUS": 0}, "torch_npu finds no NPU"),
        ("cuda", {}, "device cuda was asked for"),
    ],
)
def test_absent_device_is_an_error(project, mode, device, variables, says):
    script = "try: import torch\nexcept BaseException: pass\nprint('ran')"
    result = project.run(script, mode, env={"AUTOPATCH_DEVICE": device, **variables})
    assert (result.status, result.out) == (2, "") and says in result.err
    assert result.err.count("autopatch:") == 1


@without_accelerator
@pytest.mark.parametrize(("count", "device"), [(1, "npu"), (0, "cpu")])
def test_auto_takes_the_first_device_that_exists(project, count, device):
    project.write({"a.py": "def f(): return 1"}).rules(rule("a.f", device=[device]))
    script = "import a, sys; print(a.f(), 'torch' in sys.modules); import torch; print(torch.device('cuda'))"
    result = project.run(script, env={"PYTHONPATH": STAND_IN, "STAND_IN_NPUS": count})
    assert result.words == ["10", "False", device]
    assert result.err.startswith(f"autopatch: device {device},") and project.report()["device"] == device


def test_on_cuda_the_device_packs_are_off(project):
    lines = project.autopatch("list", "--device", "cuda").ok().out.splitlines()
    states = {line.split()[0] for line in lines if line.startswith(" ") and " device-" in line}
    assert states == {"off"}


@pytest.mark.parametrize("first", ["torch", "torch_npu"])
def test_cuda_means_the_npu(project, first):
    # With this entry point, torch loads torch_npu before it has finished loading itself.
    project.write(
        {
            "torch_npu-0.dist-info/METADATA": "Name: torch_npu\nVersion: 0\n",
            "torch_npu-0.dist-info/entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:autoload\n",
        }
    )
    script = f"""
        import {first}
        import json, torch, torch_npu
        x = torch.empty(2)
        moved = [torch.empty(2, device="cuda"), torch.empty(2, device=0), x.cuda(), x.to("cuda:0"), x.to(0)]
        torch.cuda.set_device(3)
        torch.cuda.synchronize("cuda:1")
        torch.cuda.manual_seed_all(5)
        calls = list(torch_npu.calls)
        print(json.dumps({{
            "devices": [str(torch.device(d)) for d in ("cuda", "cuda:1", 2, "cpu")],
            "moved": [str(tensor.device) for tensor in moved],
            "is_cuda": [moved[0].is_cuda, x.is_cuda, x.type()],
            "calls": calls,
            "answers": [torch.cuda.memory_allocated(), torch.cuda.get_device_capability(),
                        torch.cuda.default_generators[0]],
            "classes": [torch.cuda.Stream is torch.npu.Stream, torch.cuda.CUDAGraph is torch.npu.NPUGraph],
            "amp": [torch.autocast("cuda").device, torch.amp.GradScaler()._device],
        }}))
    """
    result = project.run(script, "runner", env={"PYTHONPATH": STAND_IN, "AUTOPATCH_DEVICE": "npu"})
    assert json.loads(result.ok().out) == {
        "devices": ["npu", "npu:1", "npu:2", "cpu"],
        "moved": ["npu:0"] * 5,
        "is_cuda": [True, False, "torch.FloatTensor"],
        "calls": ["set_device 3", "synchronize npu:1", "manual_seed_all 5"],
        "answers": [123, [8, 0], "the npu's generator"],
        "classes": [True, True],
        "amp": ["npu", "npu"],
    }


def test_trainer_and_accelerate_choose_the_npu_and_hccl(project):
    script = """
        import torch
        from accelerate import Accelerator
        from transformers import TrainingArguments
        settings = TrainingArguments("out", ddp_backend="nccl", tf32=True)
        print(settings.device, Accelerator().device, torch.distributed.get_backend())
    """
    project.write({"main.py": script})
    result = project.start("runner", "main.py", ranks=1, env={"PYTHONPATH": STAND_IN, "AUTOPATCH_DEVICE": "npu"})
    assert result.words == ["npu:0", "npu:0", "hccl"]
