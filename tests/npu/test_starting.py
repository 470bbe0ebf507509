"""Which cards a run starts, and what it says as it does."""

import json

import pytest

from forks import Interpreter

CARDS = """
import os
{before}
import torch
{after}
print(*(str(torch.cuda.get_device_properties(n).uuid)[-1] for n in range(torch.cuda.device_count())))
"""
SET = "os.environ['CUDA_VISIBLE_DEVICES'] = '{}'".format


@pytest.mark.parametrize(
    ("variables", "before", "after", "cards"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2, 5,-1,6"}, "", "", "2 5"),
        ({"CUDA_VISIBLE_DEVICES": "2"}, SET("3"), SET("4,7"), "4 7"),
        ({"CUDA_VISIBLE_DEVICES": "2", "ASCEND_RT_VISIBLE_DEVICES": "6"}, "", SET("3"), "6"),
    ],
    ids=["shell", "script", "ascend wins"],
)
def test_cuda_visible_devices_picks_the_cards(project, fake_npu, variables, before, after, cards):
    result = project.run(CARDS.format(before=before, after=after), env={**fake_npu.env, **variables})
    assert result.words == cards.split() and "autopatch: warning" not in result.err


def test_a_child_can_be_given_other_cards_and_a_descending_list_is_a_warning(project, fake_npu):
    project.write({"child.py": CARDS.format(before="", after="")})
    script = """
        import os, subprocess, sys, torch
        subprocess.run([sys.executable, "child.py"], env={**os.environ, "CUDA_VISIBLE_DEVICES": "3"})
    """
    result = project.run(script, env={**fake_npu.env, "CUDA_VISIBLE_DEVICES": "5,1"})
    assert result.words == ["3"] and '"cuda:0" is card 1' in result.err


ON_THE_CPU = """
import fake_cann, pytest, torch, torch_npu, autopatch
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
torch.manual_seed(0)
torch.distributed.init_process_group("nccl", rank=0, world_size=1, store=torch.distributed.HashStore())
torch.distributed.barrier()
layer = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to("cuda"))
optimizer = torch.optim.AdamW(layer.parameters())
for batch in torch.utils.data.DataLoader(torch.ones(2, 2), num_workers=1, pin_memory=True):
    with torch.autocast("cuda", torch.bfloat16), torch.random.fork_rng():
        checkpoint(layer, batch.cuda().requires_grad_(), use_reentrant=False).sum().backward()
    torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    optimizer.step()
torch.distributed.destroy_process_group()
config = LlamaConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
settings = TrainingArguments("out", max_steps=2, save_steps=1, gradient_checkpointing=True, report_to="none")
Trainer(LlamaForCausalLM(config).cuda(), settings, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}]).train()
with pytest.raises(autopatch.AutopatchError, match="would start an NPU"):
    torch.ones(1).npu()
print(fake_cann.has_started())
"""


@pytest.mark.parametrize(
    "variables",
    [{"AUTOPATCH_DEVICE": "cpu"}, {"FAKE_NPU_COUNT": 0}, {"CUDA_VISIBLE_DEVICES": ""}],
    ids=["asked for", "no card", "no visible card"],
)
@pytest.mark.slow(variables="{'CUDA")
def test_a_run_on_the_cpu_starts_no_card(project, fake_npu, variables):
    result = project.run(ON_THE_CPU, env={**fake_npu.env, "AUTOPATCH_DEVICE": "auto", **variables})
    assert result.words[-1] == "False" and "autopatch: device cpu" in result.err
    assert "No NPUs" not in result.out + result.err and "would start" not in result.out + result.err


def test_without_triton_ascend_compiled_code_runs_eagerly_with_one_warning(project, fake_npu):
    script = """
        import torch
        layer, x = torch.nn.Linear(2, 2).cuda(), torch.ones(2).cuda()
        compiled, function = torch.compile(layer, fullgraph=True), torch.compile(dynamic=True)(lambda x: x.sin())
        traced = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
        print(compiled(x).equal(layer(x)), function(x).equal(x.sin()))
        print(next(iter(compiled.state_dict())), traced(x)[0].item())
        layer.compile()
        layer(x).sum().backward()
    """
    result = project.write({"main.py": script}).fork(Interpreter(fake_npu), "main.py")
    assert result.words == ["True", "True", "_orig_mod.weight", "2.0"]
    assert result.err.count("warning: torch.compile needs triton-ascend") == 1


def test_doctor_finds_nothing(project, npu):
    report = json.loads(project.autopatch("doctor", "--json", env=npu.env).ok().out)
    assert (report["device"], report["findings"]) == ("npu", [])
