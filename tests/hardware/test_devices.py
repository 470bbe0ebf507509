"""Choosing the device, and what "cuda" is on an NPU."""

import json
import os

import pytest

from forks import Interpreter
from support import rule

without_accelerator = pytest.mark.skipif(
    any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd", "/dev/davinci_manager"])), reason="has an accelerator"
)


@without_accelerator
@pytest.mark.parametrize(
    ("device", "has_cann", "says"),
    [
        ("npu", False, "torch_npu is not installed"),
        ("npu", True, "finds no NPU"),
        ("cuda", False, "device cuda was asked for"),
    ],
)
def test_absent_device_is_an_error(project, request, mode, device, has_cann, says):
    variables = {**request.getfixturevalue("fake_npu").env, "FAKE_NPU_COUNT": 0} if has_cann else {}
    script = "try: import torch\nexcept BaseException: pass\nprint('ran')"
    result = project.run(script, mode, env={**variables, "AUTOPATCH_DEVICE": device})
    assert (result.status, result.out) == (2, "") and says in result.err
    assert result.err.count("autopatch:") == 1


@without_accelerator
@pytest.mark.parametrize(("count", "device"), [(1, "npu"), (0, "cpu")])
def test_auto_takes_the_first_device_that_exists(project, fake_npu, count, device):
    project.write({"a.py": "def f(): return 1"}).rules(rule("a.f", device=[device]))
    script = "import a, sys; print(a.f(), 'torch' in sys.modules); import torch; print(torch.device('cuda'))"
    result = project.run(script, env={**fake_npu.env, "AUTOPATCH_DEVICE": "auto", "FAKE_NPU_COUNT": count})
    assert result.words == ["10", "False", device]
    assert result.err.startswith(f"autopatch: device {device},") and project.report()["device"] == device


def test_on_cuda_the_device_packs_are_off(project):
    lines = project.autopatch("list", "--device", "cuda").ok().out.splitlines()
    # NVML may start before the device is known, so its wraps are always on. With NVIDIA's driver they pass calls on.
    # A script that was ported to Ascend needs MindSpeed's imports served on a GPU too.
    rules = [line for line in lines if line.startswith(" ") and " device-" in line]
    states = {line.split()[0] for line in rules if " device-nvml." not in line and " device-mindspeed." not in line}
    assert states == {"off"}


@pytest.mark.parametrize("first", ["torch", "torch_npu"])
def test_cuda_means_the_npu(project, npu, first):
    # Through its entry point, torch loads torch_npu before it has finished loading itself.
    script = f"""
        import {first}
        import json, torch
        stream = torch.accelerator.current_stream()
        print(json.dumps({{
            "devices": [str(torch.device(d)) for d in ("cuda", "cuda:1", 2, "cpu")],
            "moved": str(torch.empty(2).cuda().device),
            "capability": torch.cuda.get_device_capability(),
            "stream": torch.Stream(stream.stream_id, stream.device_index, stream.device_type) == stream,
            "classes": [torch.cuda.Stream is torch.npu.Stream, torch.cuda.CUDAGraph is torch.npu.NPUGraph],
            "amp": [torch.autocast("cuda").device, torch.amp.GradScaler()._device],
        }}))
    """
    assert json.loads(project.run(script, "runner", env=npu.env).ok().out) == {
        "devices": ["npu", "npu:1", "npu:2", "cpu"],
        "moved": "npu:0",
        "capability": [8, 0],
        "stream": True,
        "classes": [True, True],
        "amp": ["npu", "npu"],
    }


def test_trainer_and_accelerate_choose_the_npu_and_hccl(project, npu):
    script = """
        import pytest, torch
        from accelerate import Accelerator
        from transformers import TrainingArguments
        accelerator = Accelerator()
        ranks = accelerator.gather(torch.tensor([accelerator.process_index], device="cuda")).tolist()
        chosen = accelerator.device.type, accelerator.distributed_type.value, torch.distributed.get_backend()
        with pytest.raises(RuntimeError, match="device type cpu"):
            torch.distributed.all_reduce(torch.ones(1))
        settings = TrainingArguments("out", ddp_backend="nccl", tf32=True)
        if settings.process_index == 1:
            print(*chosen, *ranks, torch.cuda.current_device(), settings.device)
    """
    project.write({"main.py": script})
    result = project.fork(Interpreter(npu), "main.py", ranks=2)
    assert result.words == ["npu", "MULTI_NPU", "hccl", "0", "1", "1", "npu:1"]
