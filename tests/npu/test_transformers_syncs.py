"""A step of a transformers model makes no host sync for each layer, token or expert, and keeps stock's numbers."""

import pytest
import torch
from torch.testing import assert_close

import autopatch
import fake_cann

SIZES = {
    "vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 8, "max_position_embeddings": 128, "use_cache": False,
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
# name: (model type, its settings, batch)
GROUPED = [pytest.mark.needs("transformers>=5.2"), pytest.mark.needs("torch>=2.9")]  # or else experts are a loop
CASES = {
    "padded": ("llama", {}, "padded"),
    "eager and padded": ("llama", {"attn_implementation": "eager"}, "padded"),
    "packed": ("llama", {}, "packed"),
    "windowed": ("mistral", {"sliding_window": 5}, "padded"),
    "yarn": ("llama", {"rope_scaling": YARN}, "packed"),
    "experts": ("mixtral", {"num_local_experts": 4}, "padded"),
}

alone, on_two = pytest.mark.patched, pytest.mark.patched(ranks=2, options=["--cp=2"])
every_case = pytest.mark.parametrize(
    "case", [pytest.param(name, marks=GROUPED * (name == "experts")) for name in CASES]
)


def build(case, layers):
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, settings, _ = CASES[case]
    if case == "experts" and layers > 1:
        settings = {**settings, "num_local_experts": 32}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **settings, num_hidden_layers=layers, initializer_range=0.2)
    return AutoModelForCausalLM.from_config(config).train()


def batch(case, length, device):
    tokens = torch.randint(32, (2, length), generator=torch.Generator().manual_seed(0))
    places = torch.arange(length).expand(2, -1)
    if CASES[case][2] == "packed":
        inputs = {"position_ids": places % 8, "labels": tokens}
    else:
        is_real = places < torch.tensor([[length - 3], [length]])
        inputs = {"attention_mask": is_real.long(), "labels": tokens.masked_fill(~is_real, -100)}
    return {name: value.to(device) for name, value in {"input_ids": tokens, **inputs}.items()}


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


def counted_step(case, layers, length):
    """The counts and results of the second step. The first recognises the layers."""
    model, inputs = build(case, layers).npu(), batch(case, length, "npu")
    for _ in range(2):
        with fake_cann.counting() as counts:
            results = step(model, inputs)
    return counts, [result.cpu() for result in results]


def assert_syncs_do_not_grow(case, stock):
    (small, _), (large, found) = counted_step(case, 1, 24), counted_step(case, 2, 40)
    assert 0 < small.syncs == large.syncs < 16
    assert large.operators["npu_rotary_mul"] == 4 and large.operators["npu_fusion_attention"] == 2
    # For each of two layers and two linears: the output, the input's gradient and the weights' gradients.
    assert large.operators["npu_grouped_matmul"] == (12 if case == "experts" else 0)
    assert_close(found, stock[case], atol=1e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def masks_count_as_long(monkeypatch):
    monkeypatch.setattr("autopatch.patches.transformers.kernels.intervals._SCANNED_AT_ONCE", 1000)


@pytest.fixture(scope="module")
def stock(fake_npu):
    """The results of each case on the CPU, with every patch undone."""
    autopatch.deactivate()
    results = {case: step(build(case, 2), batch(case, 40, "cpu")) for case in CASES}
    autopatch.activate()
    return results


@alone
@every_case
def test_syncs_do_not_grow(case, stock):
    assert_syncs_do_not_grow(case, stock)


@on_two
@every_case
def test_syncs_do_not_grow_under_cp(case, stock):
    assert_syncs_do_not_grow(case, stock)
    assert any(entry["fused"] for entry in autopatch.status()["layers"] if entry["rule"].startswith("context"))
