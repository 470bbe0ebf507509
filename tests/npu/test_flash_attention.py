"""``flash_attention_2`` on an NPU gives what ``eager`` gives on the CPU."""

import pytest
import torch
from torch.testing import assert_close

import autopatch

pytestmark = [pytest.mark.patched, pytest.mark.usefixtures("npu")]
SIZES = {
    "vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 16, "num_hidden_layers": 2, "sliding_window": 5, "initializer_range": 0.2, "use_cache": False,
}  # fmt: skip


def step(kind, attention, batch, device):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES), attn_implementation=attention)
    tokens, places = torch.randint(32, (2, 24)), torch.arange(24).expand(2, -1)
    is_real = places < torch.tensor([[19], [24]])
    inputs = {
        "plain": {"input_ids": tokens, "labels": tokens},
        "padded": {"input_ids": tokens, "attention_mask": is_real.long(), "labels": tokens.masked_fill(~is_real, -100)},
        "packed": {"input_ids": tokens[:1], "position_ids": places[:1] % 15, "labels": tokens[:1]},
    }[batch]
    loss = model.to(device)(**{name: value.to(device) for name, value in inputs.items()}).loss
    loss.backward()
    return [loss.cpu(), *(parameter.grad.cpu() for parameter in model.parameters())]


@pytest.mark.parametrize("batch", ["plain", "padded", "packed"])
def test_the_sliding_window_is_kept(batch):
    found, expected = step("mistral", "flash_attention_2", batch, "npu"), step("mistral", "eager", batch, "cpu")
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_soft_capping_is_refused():
    with pytest.raises(autopatch.AutopatchError, match=r"flash-attention.*soft-capping"):
        step("gemma2", "flash_attention_2", "plain", "npu")
