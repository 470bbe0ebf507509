"""The kernels make no host sync that a layer would repeat, and keep within their operators' limits."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

import fake_cann
from autopatch.kernels import rotary
from autopatch.kernels.attention import AttentionOptions, attend
from autopatch.kernels.grouped import grouped_matmul, grouped_matmul_by_ends
from autopatch.kernels.memo import TensorMemo

pytestmark = [pytest.mark.patched, pytest.mark.usefixtures("fake_npu")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to("npu", dtype).requires_grad_() for shape in shapes]


def with_gradients(function, inputs):
    output = function(*inputs)
    return [output, *torch.autograd.grad(output.sin().sum(), inputs)]


def assert_matches(found, formula, inputs, tolerance=1e-4):
    expected = with_gradients(formula, [part.detach().cpu().double().requires_grad_() for part in inputs])
    assert_close([part.cpu().double() for part in found], expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("experts", [32, 130])
@pytest.mark.parametrize("stored", ["stacked", "transposed", "separate"])
@pytest.mark.parametrize("given", ["list", "host counts", "device counts", "ends", "ends and spare tokens"])
def test_experts_take_three_calls_and_no_sync(experts, stored, given):
    counts = [expert % 3 for expert in range(experts)]
    spare, owner = 5 * ("spare" in given), torch.repeat_interleave(torch.tensor(counts))
    inputs = leaves((sum(counts) + spare, 4), (experts, 4, 6) if stored == "stacked" else (experts, 6, 4))
    if given.startswith("ends"):
        multiply, groups = grouped_matmul_by_ends, torch.tensor(list(accumulate(counts)), dtype=torch.int32).npu()
    else:
        multiply = grouped_matmul
        groups = counts if given == "list" else torch.tensor(counts, device="cpu" if "host" in given else "npu")

    def kernel(tokens, weights):
        weights = weights if stored == "stacked" else weights.mT
        return multiply(tokens, weights.unbind() if stored == "separate" else weights, groups)

    def formula(tokens, weights):
        real = torch.einsum("tk,tkn->tn", tokens[: len(owner)], (weights if stored == "stacked" else weights.mT)[owner])
        return torch.cat([real, real.new_zeros(spare, 6)])

    with fake_cann.counting() as counted:
        found = with_gradients(kernel, inputs)
    assert (counted.syncs, counted.operators["npu_grouped_matmul"], counted.operators["mm"]) == (0, 3, 0)
    assert_matches(found, formula, inputs)


def attention_formula(options):
    def formula(query, key, value):
        attn_mask = options.mask(query.size(2), key.size(2), options.attn_mask.device).cpu()
        weights = (query @ key.mT * options.scale).exp() * ~attn_mask
        return weights / weights.sum(-1, keepdim=True).clamp(min=1e-100) @ value

    return formula


@pytest.mark.parametrize("kind", ["causal", "causal and padded", "arbitrary", "long, padded and windowed"])
def test_only_the_first_of_the_calls_that_share_a_mask_syncs(kind):
    tokens = 2050 if "long" in kind else 9
    future, padding = torch.ones(1, 1, tokens, tokens).triu(1).bool(), torch.arange(tokens) >= tokens - 4
    options = {
        "causal": AttentionOptions(0.5, attn_mask=future),
        "causal and padded": AttentionOptions(0.5, attn_mask=future | padding),
        "arbitrary": AttentionOptions(0.5, attn_mask=torch.rand(1, 1, 9, 9) < 0.5),
        "long, padded and windowed": AttentionOptions(0.5, 5, 0, padding[None, None, None]),
    }[kind]
    options, syncs = replace(options, attn_mask=options.attn_mask.npu(), shared={}), []
    for _ in range(2):
        inputs = leaves(*[(1, 1, tokens, 4)] * 3)
        with fake_cann.counting() as counted:
            found = with_gradients(lambda *parts: attend(*parts, options), inputs)
        syncs.append(counted.syncs)
    assert syncs == [1, 0]
    assert_matches(found, attention_formula(options), inputs)


@pytest.mark.parametrize(("heads", "operator_calls"), [(256, 1), (272, 0)])
def test_the_inference_operator_gets_at_most_256_heads(heads, operator_calls):
    inputs = [part.detach() for part in leaves((1, heads, 1, 16), *[(1, 8, 3, 16)] * 2, dtype=torch.float16)]
    with fake_cann.counting() as counted:
        found = attend(*inputs, AttentionOptions(0.25), inference=True)
    assert counted.operators["npu_fused_infer_attention_score"] == operator_calls
    query, key, value = (part.cpu().double().repeat_interleave(heads // part.size(1), 1) for part in inputs)
    assert_close(found.cpu().double(), (query @ key.mT * 0.25).softmax(-1) @ value, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("scale", [1.0, 1.37, 2.5])
@pytest.mark.parametrize("bound", ["unknown", "known", "read"])
def test_rotary_tables_beyond_one_reach_the_operator_without_a_sync(scale, bound):
    angles = torch.arange(5.0)[:, None] * torch.rand(1, 1, 1, 8)
    tables = [(table * scale).npu() for table in (angles.cos(), angles.sin())]
    if bound == "read":
        rotary.bound_of(*tables)  # as the first layer does
    inputs = leaves((2, 3, 5, 8))
    with fake_cann.counting() as counted:
        limit = rotary.bound_of(*tables) if bound == "read" else scale if bound == "known" else None
        found = with_gradients(lambda x: rotary.rotate(x, *tables, bound=limit), inputs)
    assert (counted.syncs, counted.operators["npu_rotary_mul"]) == (0, 1)
    cos, sin = (table.cpu().double() for table in tables)
    assert_matches(found, lambda x: x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin, inputs)


def test_a_memo_follows_views_and_writes():
    memo, tensor = TensorMemo(), torch.zeros(2, 3, device="npu")

    def total(part):
        return memo.get(part, "total", lambda: part.sum().item())

    assert total(tensor) == 0
    with fake_cann.counting() as counted:
        assert total(tensor.detach()) == 0
    assert counted.syncs == 0
    tensor[1] += 1
    assert [total(tensor), total(tensor[0]), total(tensor[1])] == [3, 0, 3]
