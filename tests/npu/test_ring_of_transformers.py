"""A ring on torch_npu gives one rank's numbers, runs on the fused operators, and makes no host sync of its own."""

import pytest
import torch
from torch.testing import assert_close

import autopatch
import fake_cann
import rings

SIZES = {
    "vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 8, "max_position_embeddings": 128, "use_cache": False, "initializer_range": 0.2,
}  # fmt: skip
LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8,
    "v_head_dim": 8, "first_k_dense_replace": 2,
}  # fmt: skip
SINKS = {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 9}
# name: (model type, its settings, batch)
CASES = {
    "plain": ("llama", {}, "plain"),
    "padded": ("llama", {}, "padded"),
    "packed": ("llama", {}, "packed"),
    "windowed": ("mistral", {"sliding_window": 7}, "padded"),
    "latent": ("deepseek_v3", LATENT, "plain"),
    "sinks": ("gpt_oss", SINKS, "plain"),
}

pytestmark = [pytest.mark.needs("transformers>=4.57"), rings.EACH]


def build(case, layers):
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, settings, _ = CASES[case]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{**SIZES, **settings}, num_hidden_layers=layers)
    return AutoModelForCausalLM.from_config(config).train()


def batch(case, length):
    tokens = torch.randint(32, (2, length), generator=torch.Generator().manual_seed(0))
    places = torch.arange(length).expand(2, -1)
    is_real = places >= torch.tensor([[length // 3], [0]])  # so some queries have no key in a block, or in any
    inputs = {
        "plain": {"labels": tokens},
        "packed": {"position_ids": places % 17, "labels": tokens},
        "padded": {"attention_mask": is_real.long(), "labels": tokens.masked_fill(~is_real.roll(1, 1), -100)},
    }
    return {"input_ids": tokens, **inputs[CASES[case][2]]}


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


def counted_step(case, layers, length):
    """The counts and results of the second step. The first recognises the layers."""
    model, inputs = build(case, layers).npu(), {name: value.npu() for name, value in batch(case, length).items()}
    for _ in range(2):
        with fake_cann.counting() as counts:
            results = step(model, inputs)
    return counts, [result.cpu() for result in results]


@pytest.fixture(scope="module")
def stock(npu):
    """The results of each case on the CPU, with every patch undone."""
    autopatch.deactivate()
    results = {case: step(build(case, 2), batch(case, 41)) for case in CASES}
    autopatch.activate()
    return results


@pytest.mark.slow(case=tuple(case for case in CASES if case != "padded"))
@pytest.mark.parametrize("case", CASES)
def test_the_numbers_are_one_ranks(fake_npu, stock, method, case):
    before = rings.calls_by(method)
    counts, found = counted_step(case, 2, 41)
    assert_close(found, stock[case], atol=1e-5, rtol=1e-4)
    assert rings.calls_by(method) - before == 4
    rings.assert_fused(counts)


@pytest.mark.slow(case="packed")
@pytest.mark.parametrize("case", ["padded", "packed"])
def test_it_syncs_no_more_than_ulysses(fake_npu, monkeypatch, method, case):
    by_ring = counted_step(case, 2, 41)[0]
    monkeypatch.setattr("autopatch.patches.cp_group.ring_size", lambda *args: 1)
    before = rings.calls_by(method)
    by_ulysses = counted_step(case, 1, 24)[0]
    assert rings.calls_by(method) == before and 0 < by_ring.syncs <= by_ulysses.syncs
