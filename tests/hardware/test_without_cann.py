"""The real torch-npu is installed and CANN is not, so that plain ``import torch`` dies."""

import ctypes.util
import os

import pytest

from fake_cann import build

pytestmark = pytest.mark.skipif(
    "ASCEND_HOME_PATH" in os.environ or bool(ctypes.util.find_library("hccl")), reason="CANN is installed"
)

TRAIN = """
import importlib.util, torch
weight = torch.zeros(1, device="cuda", requires_grad=True)
(weight - 1).square().backward()
print(weight.device, weight.grad.item(), importlib.util.find_spec("torch_npu"))
"""
GUARDED = "try: import torch_npu\nexcept ImportError: pass\n"
TRAINER = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
config = LlamaConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
trainer = Trainer(LlamaForCausalLM(config).cuda(), TrainingArguments("out", max_steps=2), train_dataset=data)
print(trainer.train().global_step, trainer.model.device)
"""


@pytest.fixture(scope="module")
def installed(fake_npu):
    return {"PYTHONPATH": build.wheel()}


def test_plain_torch_dies(project, installed):
    assert "Failed to load the backend extension" in project.plain("import torch", env=installed).err


def test_the_cpu_trains(project, installed, mode):
    result = project.run(TRAIN, mode, env={**installed, "AUTOPATCH_DEVICE": "cpu"})
    assert result.words == ["cpu", "-2.0", "None"] and "warning" not in result.err


def test_transformers_where_torch_is_told_not_to_load_it(project, installed):
    script = "from transformers.utils import is_torch_npu_available as ask; print(ask())"
    variables = {**installed, "AUTOPATCH_DEVICE": "cpu", "TORCH_DEVICE_BACKEND_AUTOLOAD": 0}
    assert project.run(script, env=variables).words == ["False"]


def test_auto_takes_the_cpu_and_says_why(project, installed):
    result = project.run(GUARDED + TRAINER, env=installed)
    assert result.words[-2:] == ["2", "cpu"]
    assert result.err.count("warning: torch_npu does not load") == 1


def test_auto_takes_the_cpu_before_torch_is_imported(project, installed):
    assert "cpu" in project.autopatch("list", env=installed).ok().out.splitlines()[0]


@pytest.mark.parametrize("start", ["", GUARDED], ids=["torch first", "torch_npu first"])
def test_the_npu_is_an_error(project, installed, start):
    result = project.run(start + TRAIN, "runner", env={**installed, "AUTOPATCH_DEVICE": "npu"})
    assert (result.status, result.out) == (2, "") and "Traceback" not in result.err
    assert "device npu was asked for, but torch_npu does not load" in result.err
