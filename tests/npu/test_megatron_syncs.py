"""A step of Megatron's GPT makes no host sync for each layer, token, expert or parameter, and keeps stock's numbers."""

import pytest
import torch
from torch.testing import assert_close

from megatron_cases import layout_table as table

DENSE, TE, RECOMPUTE = {**table.MODELS["dense"], "num_layers": 1}, table.TE, table.FULL_RECOMPUTE
LATENT = {**table.MODELS["mla"], "num_layers": 1, **table.selective("mla_up_proj", "core_attn")}
EXPERTS = {**DENSE, **table.EXPERTS, "moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.01}
# name: (model, batch)
CASES = {
    "square mask": (DENSE, "square"),
    "te and recompute": ({**DENSE, **TE, **RECOMPUTE}, "padded"),
    "packed": ({**DENSE, **RECOMPUTE}, "packed"),
    **({"packed latent": (LATENT, "packed")} if table.HAS_MORE else {}),
    "bf16 and distributed optimizer": ({**DENSE, "bf16": True, **table.SHARDED, **table.DROPOUT}, "square"),
}
UNEVEN_HEADS = {"num_attention_heads": 6, "num_query_groups": 3, "kv_channels": 8}
SPLIT_CASES = {
    "square mask": ({**DENSE, **UNEVEN_HEADS, **table.SHARDED}, "square"),
    "packed": CASES["packed"],
    "ring": ({**DENSE, "cp_comm_type": "p2p"}, "padded"),
    "packed ring": ({**DENSE, "cp_comm_type": "p2p"}, "packed"),
}
EXPERT_KINDS = {"sequential": {}, "te grouped": {**TE, **table.GROUPED}}
if table.RELEASE < 17:
    EXPERT_KINDS["grouped"] = {
        **table.GROUPED,
        **({} if table.HAS_MORE else {"moe_use_legacy_grouped_gemm": True}),
    }

pytestmark = pytest.mark.patched(library="megatron")
alone, on_two = pytest.mark.patched(ranks=1), pytest.mark.patched(ranks=2, options=["--cp=2"])


@pytest.fixture
def steps(fake_npu):
    from megatron_cases import counted_steps

    return counted_steps


def assert_syncs_do_not_grow(steps, description, kind):
    small = steps.count_step(description, kind)
    large = steps.count_step({**description, "num_layers": 2}, kind, length=32)
    assert large.launches > small.launches
    assert 0 < small.syncs == large.syncs < 20


@alone
@pytest.mark.parametrize("case", CASES)
def test_syncs_do_not_grow_with_depth_or_length(steps, case):
    assert_syncs_do_not_grow(steps, *CASES[case])


@on_two
@pytest.mark.slow(case="packed ring")
@pytest.mark.parametrize("case", SPLIT_CASES)
def test_syncs_do_not_grow_under_cp(steps, case):
    assert_syncs_do_not_grow(steps, *SPLIT_CASES[case])


@alone
@pytest.mark.parametrize("kind", ["square", "padded", "packed"])
def test_the_numbers_are_stocks(steps, kind):
    assert_close(*steps.beside_stock({**DENSE, **RECOMPUTE, "num_layers": 2}, kind), atol=1e-4, rtol=1e-4)


@on_two
@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_the_numbers_are_stocks_under_cp(steps, kind):
    description = {**DENSE, **UNEVEN_HEADS, **RECOMPUTE, "num_layers": 2}
    assert_close(*steps.beside_stock(description, kind), atol=1e-4, rtol=1e-4)


@on_two
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["square", "packed"])
def test_syncs_do_not_grow_with_megatrons_own_context_parallelism(steps, kind):
    assert_syncs_do_not_grow(steps, {**DENSE, **table.CP, **table.DROPOUT}, kind)


@alone
def test_a_mask_is_read_again_in_the_next_step(steps):
    steps.models.start()
    model, inputs = steps.models.make_model(**DENSE), steps.batch("square", 16)
    causal = model(**inputs)
    inputs["attention_mask"].data.zero_()  # like a collective, this leaves the version counter as it was
    found = model(**inputs)
    assert_close(found, model(**{**inputs, "attention_mask": inputs["attention_mask"].clone()}))
    assert not torch.allclose(found, causal)


def assert_only_the_dispatcher_syncs(steps, kind):
    description = {**EXPERTS, **EXPERT_KINDS[kind]}
    # The deeper one first, since Megatron sizes a global log of the balancing losses by the first model.
    large = steps.count_step({**description, "num_layers": 2, "num_moe_experts": 32}, "square")
    small = steps.count_step({**description, "num_moe_experts": 4}, "square")
    assert large.dispatcher_syncs == 2 * small.dispatcher_syncs > 0
    assert large.syncs - large.dispatcher_syncs == small.syncs - small.dispatcher_syncs
    # For each of two layers and two linears: the output, the input's gradient and the weights' gradients.
    assert large.operators["npu_grouped_matmul"] == (0 if kind == "sequential" else 12)


@alone
@pytest.mark.slow(kind="sequential")
@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_with_experts_only_the_dispatcher_syncs(steps, kind):
    assert_only_the_dispatcher_syncs(steps, kind)


@on_two
def test_with_experts_only_the_dispatcher_syncs_under_cp(steps):
    assert_only_the_dispatcher_syncs(steps, "te grouped")
