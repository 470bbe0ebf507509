"""``flash_attention_2`` and its relatives give what ``eager`` gives on the CPU."""

import json

import pytest
import torch
from torch.testing import assert_close

import autopatch
from formulas import DEVICE
from stock import unpatched

pytestmark = [pytest.mark.patched, pytest.mark.usefixtures("target")]
SIZES = {
    "vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 16, "num_hidden_layers": 2, "sliding_window": 5, "initializer_range": 0.2, "use_cache": False,
    "num_local_experts": 2, "num_experts_per_tok": 2, "attn_logit_softcapping": 1.0, "pad_token_id": 0,
}  # fmt: skip
BATCHES = ("plain", "padded", "packed")


def build(kind, attention):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES), attn_implementation=attention)


def step(kind, attention, batch, device):
    model = build(kind, attention).to(device)
    tokens, places = torch.randint(32, (2, 24)), torch.arange(24).expand(2, -1)
    is_real = places < torch.tensor([[19], [24]])
    calls = {
        "plain": [{"input_ids": tokens, "labels": tokens}],
        "padded": [{"input_ids": tokens, "attention_mask": is_real.long(), "labels": tokens.where(is_real, -100)}],
        "packed": [{"input_ids": part, "labels": part} for part in tokens[:1].split(15, 1)],
    }[batch]
    if batch == "packed" and attention != "eager":
        labels = tokens[:1].where(places[:1] != 15, -100)
        calls = [{"input_ids": tokens[:1], "position_ids": places[:1] % 15, "labels": labels}]
    loss = sum(
        model(**{name: value.to(device) for name, value in inputs.items()}, num_items_in_batch=40).loss
        for inputs in calls
    )
    loss.backward()
    return [loss.cpu(), *(parameter.grad.cpu() for parameter in model.parameters())]


def flash_calls():
    return sum(entry["fused"] for entry in autopatch.status()["layers"] if "flash" in entry["rule"])


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        ("mistral", "flash_attention_2"),  # a sliding window
        ("gemma2", "flash_attention_3"),  # soft-capping
        ("gpt_oss", "kernels-community/vllm-flash-attn3"),  # attention sinks
    ],
)
def test_a_step_matches_eager(kind, attention):
    before = flash_calls()
    found = [step(kind, attention, batch, DEVICE) for batch in BATCHES]
    assert flash_calls() == before + 2 * len(BATCHES)
    with unpatched():
        expected = [step(kind, "eager", batch, "cpu") for batch in BATCHES]
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_built_model_switches_generates_and_saves_nothing_of_it(tmp_path):
    model = build("mistral", "eager").cuda().eval()
    tokens = torch.randint(1, 32, (2, 8), device="cuda")
    mask = (torch.arange(8) >= torch.tensor([[3], [0]])).long().cuda()
    arguments = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False, "use_cache": True}
    expected, before = model.generate(tokens, **arguments), flash_calls()
    model.set_attn_implementation("flash_attention_2")
    assert torch.equal(model.generate(tokens, **arguments), expected) and flash_calls() > before
    model.save_pretrained(tmp_path)
    assert "flash" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))


def test_flash_attention_is_not_chosen_unasked():
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model("modernbert", hidden_size=32, num_attention_heads=2, num_hidden_layers=1)
    assert AutoModel.from_config(config).config._attn_implementation == "sdpa"


def test_remote_code_may_import_flash_attn(tmp_path):
    from transformers.dynamic_module_utils import check_imports
    from transformers.utils import is_flash_attn_2_available

    (tmp_path / "served.py").write_text("from flash_attn import flash_attn_func\n")
    (tmp_path / "missing.py").write_text("import flash_attn, no_such_package\n")
    assert is_flash_attn_2_available() and check_imports(tmp_path / "served.py") == []
    with pytest.raises(ImportError, match=r"environment: no_such_package\."):
        check_imports(tmp_path / "missing.py")
