"""The fused permutation of tokens for experts gives Megatron's results, and leaves it the calls that do not fit."""

import inspect
import random
from importlib.metadata import version

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import autopatch
import fake_cann
from megatron_cases.layout_table import FULL_RECOMPUTE, MODELS
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    from megatron_cases import models

pytestmark = [
    pytest.mark.patched(ranks=1, library="megatron"),
    pytest.mark.usefixtures("fake_npu"),
    pytest.mark.skipif(not version("megatron-core").startswith("0.16"), reason="the rules are for 0.16"),
]
OPERATORS = "npu_moe_token_permute", "_npu_moe_token_unpermute"


def round_trip(tokens, routing_map, probs, is_stock):
    permute, unpermute = (inspect.unwrap(one) if is_stock else one for one in (moe_utils.permute, moe_utils.unpermute))
    permuted, weights, indices = permute(tokens, routing_map, probs)
    output = unpermute((permuted * weights[:, None]).to(tokens.dtype), indices, tokens.shape)
    upstream = torch.arange(output.numel(), device=output.device).view_as(output) % 5 - 2  # differs by row
    return [permuted, weights, indices, output, *torch.autograd.grad(output, (tokens, probs), upstream.to(output))]


@pytest.mark.parametrize("seed", range(12))
def test_random_routes_give_megatrons_results(seed):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    count, experts = pick.choice([1, 5, 33]), pick.choice([1, 4, 9])
    chosen = torch.rand(count, experts, generator=generator).topk(pick.randint(1, experts)).indices
    routing_map = torch.zeros(count, experts, dtype=torch.bool).scatter(1, chosen, True).cuda()
    # Small whole numbers, which bfloat16 sums exactly in any order.
    tokens = torch.randint(-3, 4, (6, count), generator=generator).to("cuda", torch.bfloat16).T.requires_grad_()
    probs = torch.randint(1, 4, (count, experts), generator=generator).float().cuda().requires_grad_()
    with fake_cann.counting() as counted:
        found = round_trip(tokens, routing_map, probs, is_stock=False)
    assert [counted.operators[name] for name in OPERATORS] == [1, 2] and counted.syncs == 1
    assert_close(found, round_trip(tokens, routing_map, probs, is_stock=True), atol=0, rtol=0)


def step(**changes):
    models.start()
    model = models.make_model(**{**MODELS["moe"], "num_layers": 1, "bf16": True, **changes})
    model, tokens = model.to(model.config.params_dtype), models.tokens(2, 8)
    with fake_cann.counting() as counted:
        losses = model(tokens, None, None, labels=tokens)
        losses.sum().backward()
    return counted.operators[OPERATORS[0]], [losses, *(part.grad for part in model.parameters())]


@pytest.mark.parametrize(
    ("changes", "calls"),
    [
        ({}, 1),
        (FULL_RECOMPUTE, 2),
        ({"bf16": False}, 0),
        ({"moe_token_dispatcher_type": "allgather"}, 0),
        ({"moe_expert_capacity_factor": 0.75}, 0),
        ({"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}, 0),
    ],
    ids=["plain", "recompute", "float32", "allgather", "capacity", "padded"],
)
def test_a_model_trains_as_with_megatrons_functions(monkeypatch, changes, calls):
    found = step(**changes)
    for name in ("permute", "unpermute"):
        monkeypatch.setattr(token_dispatcher, name, inspect.unwrap(getattr(moe_utils, name)))
    expected = step(**changes)
    assert (found[0], expected[0]) == (calls, 0)
    assert_close(found[1], expected[1], atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.patched(options=["--check"])
@pytest.mark.parametrize(
    ("operator", "factor", "failed"),
    [
        (None, 1, set()),
        (OPERATORS[0], 1.5, {"permute"}),
        (OPERATORS[1], torch.nan, {"permute", "unpermute"}),  # it is the backward of permute too
    ],
)
def test_check_finds_a_faulty_operator(monkeypatch, operator, factor, failed):
    from autopatch.runtime import current
    from fake_cann import formulas

    def faulty(formula, schema, given, call=formulas.call):
        def spoil(tensor):
            return tensor * factor if schema.name.endswith(str(operator)) and tensor.is_floating_point() else tensor

        return tree_map_only(torch.Tensor, spoil, call(formula, schema, given))

    monkeypatch.setattr(formulas, "call", faulty)
    current.run.checks.__init__()
    step()
    checks = {
        check["rule"].split(".")[1]: check for check in autopatch.status()["checks"] if "permute" in check["rule"]
    }
    assert len(checks) == 2 and not any(check["unchecked"] for check in checks.values())
    assert {name for name, check in checks.items() if check["mismatch"]} == failed
