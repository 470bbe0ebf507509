"""What older releases of transformers need: attention that a layer writes out, and masks that are built with vmap."""

import json

import pytest

import autopatch

RULE = "kernels-transformers.attention"
MORE = "it does more to its scores"


def product(query, key):
    return query @ key.transpose(-1, -2)


def standard(query, key, value, mask):
    weights = (product(query, key) / 4 + mask[:, :, :, : key.size(2)]).softmax(-1)
    return weights @ value, weights


def in_place_and_scaled_last(query, key, value, mask):
    scores = product(query, key)
    scores += mask[:, :, :, : key.size(2)]
    scores /= 4
    return scores.float().softmax(dim=-1).to(value.dtype) @ value, value


def direct_sdpa(query, key, value, mask):
    from torch.nn.functional import scaled_dot_product_attention

    return scaled_dot_product_attention(query, key, value, mask[:, :, :, : key.size(2)], scale=0.3), value


def with_one_key_head(query, key, value, mask):
    return direct_sdpa(query, key[:, :1], value[:, :1], mask)


def capped(query, key, value, mask):
    return (product(query, key).tanh() + mask[..., :9]).softmax(-1) @ value, value


def over_queries(query, key, value, mask):
    return product(query, key).softmax(-2) @ value, value


def scaled_weights(query, key, value, mask):
    return (product(query, key).softmax(-1) * 2) @ value, value


def with_a_bias(query, key, value, mask):
    return standard(query, key, value, mask.clamp(min=-2))


def outcomes_of(layer):
    entries = [entry for entry in autopatch.status()["layers"] if (entry["rule"], entry["layer"]) == (RULE, layer)]
    return {reason for entry in entries for reason, calls in {"": entry["fused"], **entry["stock"]}.items() if calls}


@pytest.mark.patched
@pytest.mark.parametrize(
    ("function", "outcome"),
    [
        (standard, ""),
        (in_place_and_scaled_last, ""),
        (direct_sdpa, ""),
        (with_one_key_head, ""),
        (capped, MORE),
        (over_queries, MORE),
        (scaled_weights, MORE),
        (with_a_bias, "its mask holds a bias"),
    ],
)
def test_attention_that_a_layer_writes_out(function, outcome):
    import torch

    from autopatch.patches.transformers.kernels import attention

    def forward(self, query, key, value, attention_mask):
        return function(query, key, value, attention_mask)

    layer = type(function.__name__, (torch.nn.Module,), {"forward": forward, "hint": lambda _: torch.softmax})()
    attention.in_every_model(lambda _model: None)(layer)  # the rule itself is off on the newest releases
    torch.manual_seed(0)
    inputs = [part.requires_grad_() for part in torch.randn(3, 2, 4, 9, 16)]
    hidden = torch.ones(2, 1, 9, 10, dtype=torch.bool).triu(1)
    hidden[1, :, :, :2] = True  # left padding, whose queries see no key
    mask = torch.zeros(hidden.shape).masked_fill(hidden, torch.finfo(torch.float32).min)

    def results(call):
        output, weights = call(*inputs, mask)
        return output, torch.autograd.grad(output.square().sum() + weights.square().sum(), inputs)

    torch.testing.assert_close(results(layer), results(function), rtol=1e-4, atol=1e-4)
    assert outcomes_of(function.__name__) == {outcome}


@pytest.mark.patched
@pytest.mark.parametrize("name", ["matmul", "scaled_dot_product_attention"])
def test_a_scripts_own_wrapper_runs_once_in_attention_that_a_layer_writes_out(name, monkeypatch):
    import torch

    from autopatch.patches.transformers.kernels import attention

    def forward(self, x, attention_mask=None):
        if name == "matmul":
            return torch.matmul(torch.matmul(x, x.mT).softmax(-1), x)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    layer, x = type(name, (torch.nn.Module,), {"forward": forward})(), torch.linspace(-1, 1, 96).view(1, 2, 6, 8)
    attention.in_every_model(lambda _model: None)(layer)
    owner = torch if name == "matmul" else torch.nn.functional
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs) * 2)
    torch.testing.assert_close(layer(x), forward(layer, x))


@pytest.mark.patched
def test_a_deferred_mask_that_needs_vmap_can_be_read():
    import torch
    from transformers import masking_utils

    request = {"batch_size": 2, "q_length": 5, "kv_length": 5, "cache_position": torch.arange(5), "use_vmap": True}
    if "q_length" not in masking_utils.sdpa_mask.__code__.co_varnames[:2]:
        del request["q_length"]
    padding = torch.arange(5) >= torch.tensor([[0], [2]])
    mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](**request, attention_mask=padding)
    assert mask.is_pending
    assert torch.equal(mask, torch.ones(5, 5, dtype=torch.bool).tril() & padding[:, None, None])


@pytest.mark.needs("transformers<5.20")
@pytest.mark.patched(options=[f"--disable={RULE}"])
def test_one_name_turns_off_every_way_to_attention():
    import torch
    import transformers

    config = transformers.GPTJConfig(vocab_size=9, n_embd=16, n_head=2, n_layer=1, rotary_dim=4)
    transformers.GPTJModel(config)(torch.ones(1, 5, dtype=torch.long))
    report = autopatch.status()
    assert {rule["status"] for rule in report["rules"] if rule["id"].startswith(RULE)} == {"skipped"}
    assert RULE not in json.dumps(report["layers"])
