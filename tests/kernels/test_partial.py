"""Attention by blocks of keys that are merged, as a ring does it, beside a float64 formula."""

import random
from dataclasses import replace
from itertools import pairwise, product

import pytest
import torch

import fake_cann
from autopatch.kernels.attention import AttentionOptions, cuda, npu, partial, tiles
from formulas import DEVICE, TOLERANCE, attention, compare, leaves

pytestmark = [pytest.mark.patched(options=None), pytest.mark.usefixtures("target")]
DTYPES = [dtype for dtype in TOLERANCE if DEVICE != "npu" or dtype != torch.float64]


class Merged(torch.autograd.Function):
    """Attention from the given (rows, columns) blocks, which cover the scores."""

    @staticmethod
    def forward(ctx, query, key, value, bias, options, blocks):
        sizes, precise = (query.size(2), key.size(2)), torch.promote_types(query.dtype, torch.float32)
        calls = [(*block, replace(options, bias=bias, sinks=None).within(*block, *sizes)) for block in blocks]
        results = [partial.forward(query[:, :, r], key[:, :, c], value[:, :, c], block) for r, c, block in calls]
        lse = query.new_full(query.shape[:3], -torch.inf, dtype=precise)
        if options.sinks is not None:
            lse[:] = options.sinks[:, None]
        for (rows, _), result in zip(blocks, results, strict=True):
            assert result.lse.dtype == precise and result.output.dtype == query.dtype
            assert not result.output.cpu()[result.lse.cpu().isneginf()].any()
            lse[:, :, rows] = torch.stack([lse[:, :, rows], result.lse]).cpu().logsumexp(0)
        output = lse.new_zeros(*lse.shape, value.size(3))
        for (rows, _), result in zip(blocks, results, strict=True):
            share = (result.lse - lse[:, :, rows].masked_fill(lse[:, :, rows] == -torch.inf, 0)).exp()
            output[:, :, rows] += result.output * share[..., None]
        ctx.kept = query, key, value, bias, output, lse, calls, [result.state for result in results]
        Merged.lse = lse
        return output.to(query.dtype, copy=True)

    @staticmethod
    def backward(ctx, grad):
        query, key, value, bias, output, lse, calls, states = ctx.kept
        grads = [None if x is None else torch.zeros_like(x, dtype=lse.dtype) for x in (query, key, value, bias)]
        for (rows, columns, block), state in zip(calls, states, strict=True):
            grad_bias = AttentionOptions(1, bias=grads[3]).within(rows, columns, query.size(2), key.size(2)).bias
            parts = partial.backward(
                grad[:, :, rows], query[:, :, rows], key[:, :, columns], value[:, :, columns], output[:, :, rows],
                lse[:, :, rows], block, state, grad_bias=grad_bias,
            )  # fmt: skip
            for total, span, part in zip(grads[:3], (rows, columns, columns), parts, strict=True):
                total[:, :, span] += part
        return *grads, None, None


def cuts(pick, length):
    edges = sorted([0, length, *(pick.randint(0, length) for _ in range(pick.randint(0, 2)))])
    return [slice(*pair) for pair in pairwise(edges)]


def on_device(options):
    tensors = {name: value.to(DEVICE) for name, value in vars(options).items() if isinstance(value, torch.Tensor)}
    return replace(options, **tensors)


def compare_merged(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    batch, groups, queries = pick.choice([1, 2]), pick.choice([1, 2]), pick.choice([1, 5, 17, 40, 40, 300])
    heads, keys = groups * pick.choice([1, 3]), max(1, queries + pick.choice([0, 0, 0, 1, 30, -9]))
    width, value_width = pick.choice([(16, 16), (16, 16), (6, 6), (12, 8), (12, 8), (8, 12)])
    padded = torch.arange(keys) < torch.randint(keys + 1, (batch, 1, 1, 1))
    masks = [padded, padded, torch.rand(1, heads, queries, keys) < 0.7, torch.rand(1, 1, queries, 1) < 0.5]
    options = AttentionOptions(
        scale=pick.choice([0.1, 0.3]),
        left=pick.choice([None, None, None, 0, 5, 140]),
        right=pick.choice([None, 0, 0, 0, 3]),
        attn_mask=pick.choice(masks) if pick.random() < 0.4 else None,
        sinks=torch.randn(heads) if pick.random() < 0.2 else None,
        softcap=1.5 if pick.random() < 0.1 else 0.0,
        alibi_slopes=torch.rand(pick.choice([1, batch]), heads) / 20 if pick.random() < 0.1 else None,
        shared={},  # one block's mask must not serve another
    )
    shapes = [(batch, heads, queries, width), (batch, groups, keys, width), (batch, groups, keys, value_width)]
    shapes.append(pick.choice([(1, heads, queries, keys), (batch, 1, 1, keys)]) if pick.random() < 0.15 else None)
    inputs, blocks = leaves(pick.choice(DTYPES), *shapes), list(product(cuts(pick, queries), cuts(pick, keys)))
    blocks = [(rows, columns) for rows, columns in blocks if rows.stop > rows.start]

    def plain(query, key, value, bias):
        output, lse = attention(query, key, value, replace(options, bias=bias), with_lse=True)
        tolerance = max(TOLERANCE[inputs[0].dtype], 1e-6)  # sinks are float32
        torch.testing.assert_close(Merged.lse.cpu().double(), lse.detach(), atol=tolerance, rtol=tolerance)
        return output

    if inputs[0].dtype == torch.float64 and options.sinks is not None:
        options = replace(options, sinks=options.sinks.double())
    if inputs[0].dtype == torch.float64 and options.alibi_slopes is not None:
        options = replace(options, alibi_slopes=options.alibi_slopes.double())
    compare(lambda *parts: Merged.apply(*parts, on_device(options), blocks), plain, inputs, f"seed {seed}")


def test_merged_blocks_match_the_formula(monkeypatch):
    monkeypatch.setattr(npu, "_MASKED_ROWS", 32)
    before = fake_cann.operators.copy()
    for seed in range(60 if fake_cann.is_running() else 250):
        compare_merged(seed)
    calls = fake_cann.operators - before
    assert not fake_cann.is_running() or calls["npu_fusion_attention_grad"] == calls["npu_fusion_attention"] > 60


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("head_dims", [(64, 64), (12, 6)])
def test_cudas_kernels_take_a_rings_blocks(dtype, head_dims):
    if DEVICE != "cuda":
        pytest.skip("needs --device cuda")
    inputs = leaves(dtype, (2, 4, 150, head_dims[0]), (2, 2, 150, head_dims[0]), (2, 2, 150, head_dims[1]))
    options, halves = AttentionOptions(0.1, right=0), [slice(0, 70), slice(70, 150)]
    assert partial.forward(*inputs, options).state.kernel in (cuda.FLASH, cuda.EFFICIENT)
    blocks = list(product(halves, halves))
    compare(lambda *x: Merged.apply(*x, None, options, blocks), lambda *x: attention(*x, options), inputs, "CUDA")


@pytest.mark.parametrize("name", ["FLASH", "EFFICIENT"])
def test_calls_of_cudas_kernels_fit_torchs_schemas_and_shapes(name):
    """Meta tensors have no values, and need no GPU."""
    inputs = [torch.empty(2, heads, 50, width, device="meta") for heads, width in ((4, 12), (2, 12), (2, 6))]
    kernel, options = getattr(cuda, name), AttentionOptions(0.1, right=0, dropout=0.1)
    output, lse, states = tiles.forward(kernel, *inputs, options)
    grads = tiles.backward(kernel, output, *inputs, output, lse, options, states)
    assert (output.shape, lse.shape) == ((2, 4, 50, 6), (2, 4, 50))
    assert [grad.shape for grad in grads] == [part.shape for part in inputs]
    if not torch.backends.cuda.is_built():
        assert cuda.kernel_for(*inputs, options) is None


@pytest.mark.parametrize("softcap", [0.0, 5.0])
@pytest.mark.parametrize("right", [None, 0])
def test_backward_repeats_each_blocks_dropout(right, softcap):
    torch.manual_seed(0)
    # With the identity as values the output is the weights, which shows what was dropped.
    query, key = leaves(torch.float32, (1, 2, 160, 160), (1, 1, 160, 160))
    value = torch.eye(160, device=DEVICE)[None, None].requires_grad_()
    options = AttentionOptions(0.05, right=right, dropout=0.25, softcap=softcap)
    blocks = [(slice(0, 160), slice(0, 80)), (slice(0, 160), slice(80, 160))]
    output = Merged.apply(query, key, value, None, options, blocks)
    kept = output.detach().cpu() != 0
    torch.rand(9, device=DEVICE)  # the generator moves on before backward

    def plain(query, key, value):
        weights = attention(query, key, torch.eye(160, dtype=torch.float64)[None, None], options)
        assert (kept.sum() / (weights != 0).sum()).item() == pytest.approx(0.75, abs=0.015)
        return weights * kept / 0.75 @ value

    assert not torch.equal(kept[..., 80:, :80], kept[..., 80:, 80:])
    compare(lambda *_: output, plain, [query, key, value], "dropout")


@pytest.mark.parametrize("wrong", ["output", "lse"])
@pytest.mark.parametrize("error", [0.01, torch.nan])
def test_backward_uses_the_statistics_that_it_is_given(wrong, error):
    query, key, value, grad = (torch.randn(1, 2, 24, 16).to(DEVICE) for _ in range(4))
    options = AttentionOptions(0.3, right=0)
    right = partial.forward(query, key, value, options)
    results = right, right._replace(**{wrong: getattr(right, wrong) + error})
    one, other = (partial.backward(grad, query, key, value, *result[:2], options, None)[0] for result in results)
    assert one.isfinite().all() and not torch.allclose(one.cpu(), other.cpu(), atol=1e-3)


def test_calls_that_would_give_wrong_numbers_are_refused():
    part = torch.randn(1, 2, 4, 8).to(DEVICE)
    options, bias = AttentionOptions(0.3), torch.zeros(1, 1, 4, 4).to(DEVICE).requires_grad_()
    output, lse, _ = partial.forward(part, part, part, options)
    with pytest.raises(ValueError, match="takes no sinks"):
        partial.forward(part, part, part, replace(options, sinks=part[0, :, 0, 0]))
    for message, changes in {"needs the state": {"dropout": 0.1}, "pass grad_bias": {"bias": bias}}.items():
        with pytest.raises(ValueError, match=message):
            partial.backward(part, part, part, part, output, lse, replace(options, **changes), None)
    with pytest.raises(ValueError, match="for queries of"):
        partial.backward(part, part, part, part, output, lse[:, :, :1], options, None)
