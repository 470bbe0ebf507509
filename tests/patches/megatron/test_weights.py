"""Converts tiny Hugging Face models to Megatron and back, with mbridge and examples/convert_weights.py."""

import runpy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from autopatch import AutopatchError
from patched import IS_CHILD
from support import ROOT

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from pathlib import Path

    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoModelForCausalLM

    from megatron_cases import models

    convert = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/convert_weights.py")))

pytestmark = [pytest.mark.needs("mbridge"), pytest.mark.patched(ranks=2, library="megatron")]

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
TP, PP, EP = ({f"{kind}_model_parallel_size": 2} for kind in ("tensor", "pipeline", "expert"))
CASES = {
    "llama tied": ("llama", {"tie_word_embeddings": True}, PP),
    "llama 3": ("llama", {"rope_scaling": LLAMA3, "max_position_embeddings": 2**17}, TP),
    "qwen2 tied": ("qwen2", {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}, TP),
    "qwen3": ("qwen3", {"head_dim": 16}, PP),
    "mixtral": ("mixtral", {"num_local_experts": 4}, EP),
    "qwen2 experts": ("qwen2_moe", {**EXPERTS, "shared_expert_intermediate_size": 16}, EP),
    "qwen3 experts": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}, TP),
}


def saved(name, kind, seed=0, **fields):
    """Returns the folder of a random bfloat16 model. Its norms and biases are random too, or a swap would not show."""
    if dist.get_rank() == 0:
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **fields))
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.bfloat16().save_pretrained(name)
    dist.barrier()
    return name


def round_trip(name, kind, fields, layout):
    models.start(**layout)
    source = saved(name, kind, **fields)
    assert convert.logits_gap(convert.load(source, torch.float32)[1], source)[0] < 1e-4
    convert.to_megatron(source, Path(name, "megatron"))
    dist.barrier()
    models.start()  # the checkpoint loads into another layout
    # The weights must come from the checkpoint, and not from the model that gives the config.
    other = saved(f"{name} other", kind, seed=1, **fields)
    convert.to_hf(other, Path(name, "megatron"), Path(name, "back"))
    dist.barrier()
    before, after = (load_file(Path(name, folder, "model.safetensors")) for folder in (".", "back"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(Path(name, "back")).config.model_type == kind


@pytest.mark.slow(name="qwen")
@pytest.mark.parametrize("name", CASES)
def test_a_model_has_transformers_logits_and_converts_back(name):
    round_trip(name, *CASES[name])


@pytest.mark.slow
def test_on_an_npu(npu):
    round_trip("npu", *CASES["mixtral"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, PP, EP], ids=["tp", "pp", "ep"])
def test_a_split_model_is_written_whole(layout):
    models.start(**layout)
    name = saved(next(iter(layout)), "mixtral", num_local_experts=4, tie_word_embeddings=True)
    convert.to_megatron(name, Path(name, "megatron"), check=False)
    dist.barrier()
    convert.to_hf(name, Path(name, "megatron"), Path(name, "back"))
    dist.barrier()
    before, after = (load_file(Path(name, folder, "model.safetensors")) for folder in (".", "back"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        ("llama", {"attention_bias": True, "hidden_act": "gelu"}, "hidden_act='gelu', attention_bias=True"),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("mixtral", {"sliding_window": 8}, "sliding_window=8"),
    ],
)
def test_a_setting_that_would_be_lost_is_refused(kind, fields, cause):
    models.start()
    with pytest.raises(AutopatchError, match=cause):
        convert.AutoBridge.from_config(AutoConfig.for_model(kind, **SIZES, **fields))
