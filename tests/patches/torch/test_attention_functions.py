"""torch's ``flex_attention`` and ``varlen_attn`` against float64 formulas, forward and backward."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

import attention_formula as formula
from attention_formula import int32, seeded
from formulas import DEVICE, compare, leaves

pytestmark = [pytest.mark.patched, pytest.mark.usefixtures("target")]


def grid(batch, heads, q_len, kv_len):
    return torch.meshgrid(*map(torch.arange, (batch, heads, q_len, kv_len)), indexing="ij")


def plain_scores(q, k, score_mod=None, visible=None):
    scores = formula.scores(q.transpose(1, 2), k.transpose(1, 2))
    scores = score_mod(scores, *grid(*scores.shape)) if score_mod else scores
    return scores if visible is None else scores.masked_fill(~visible, -torch.inf)


def plain_flex(q, k, v, **options):
    return formula.weighted(plain_scores(q, k, **options), v.transpose(1, 2)).transpose(1, 2)


def mask_mods(documents):
    return [
        None,
        lambda b, h, i, j: i >= j,
        lambda b, h, i, j: (i > j) & (i - j < 20 + 30 * h),
        lambda b, h, i, j: (documents[b, i] == documents[b, j]) & (i >= j),
    ]


def score_mods(table):
    return [
        None,
        lambda score, b, h, i, j: 2 * torch.tanh(score / 2) + table[h, 0],
        lambda score, b, h, i, j: torch.where(j <= i + 3, score + table[h, (i - j).abs().clamp(max=7)], -torch.inf),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_flex_attention(seed):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    rng = seeded(seed)
    length, (masking, scoring) = rng.choice([37, 300]), divmod(seed, 3)
    documents = (torch.rand(2, length) < 0.05).cumsum(1)
    mask_mod, plain_mask = mask_mods(documents.to(DEVICE))[masking], mask_mods(documents)[masking]
    block_mask = mask_mod and create_block_mask(mask_mod, 2, 4, length, length, "cuda", rng.choice([16, 128]))
    visible = plain_mask and plain_mask(*grid(2, 4, length, length))
    dtype = rng.choice([torch.float32, torch.bfloat16])
    inputs = leaves(dtype, (2, 4, length, 16), *[(2, 2, length, 16)] * 2)
    inputs += leaves(torch.float32, (4, 8) if scoring else None)

    def kernel(q, k, v, table):
        return flex_attention(q, k, v, score_mods(table)[scoring], block_mask, enable_gqa=True)

    def plain(q, k, v, table):
        return plain_flex(q, k, v, score_mod=score_mods(table)[scoring], visible=visible)

    compare(kernel, plain, inputs, seed)


def test_the_logsumexp_has_a_gradient():
    from torch.nn.attention.flex_attention import flex_attention

    inputs = leaves(torch.float32, *[(1, 2, 20, 16)] * 2)
    compare(
        lambda q, k: flex_attention(q, k, k, return_lse=True)[1],
        lambda q, k: plain_scores(q, k).logsumexp(-1),
        inputs,
        "lse",
    )


def test_blocks_that_are_not_listed_are_hidden_and_full_ones_are_not_masked():
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    partial_blocks, full_blocks = [[0, 9, 9], [1, 9, 9], [2, 9, 9]], [[0, 0, 0], [2, 0, 0], [1, 0, 0]]
    lists = (int32(each)[None, None] for each in ([1, 1, 1], partial_blocks, [0, 1, 1], full_blocks))
    partial_counts, partial_indices, *full = lists
    block_mask = BlockMask.from_kv_blocks(partial_counts, partial_indices % 3, *full, 4, lambda b, h, i, j: i >= j)
    visible = torch.block_diag(*[torch.ones(4, 4).tril()] * 3).bool()
    visible[4:8, 8:] = visible[8:, 4:8] = True
    inputs = leaves(torch.float32, *[(1, 2, 12, 16)] * 3)
    compare(partial(flex_attention, block_mask=block_mask), partial(plain_flex, visible=visible), inputs, "blocks")
    with pytest.raises(ValueError, match="lengths"):
        flex_attention(*(each[:, :, :8] for each in inputs), block_mask=block_mask)


def test_backward_sees_the_variables_that_forward_saw():
    from torch.nn.attention.flex_attention import flex_attention

    def layers(attend, x):
        for factor in (0.5, 2.0):
            x = attend(x, x, x, score_mod=lambda score, b, h, i, j: score * factor)  # noqa: B023
        return x

    compare(partial(layers, flex_attention), partial(layers, plain_flex), leaves(torch.float32, (1, 2, 9, 16)), "loop")
    (x,), factor = leaves(torch.float32, (1, 2, 9, 16)), torch.ones(2, device=DEVICE)
    output = flex_attention(x, x, x, lambda score, b, h, i, j: score * factor[h])
    factor.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


@pytest.mark.slow(target="npu")  # without triton-ascend, nothing is compiled there by default
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_flex_attention_compiles_into_one_graph(backend):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    block_mask = create_block_mask(mask_mods(None)[1], None, None, 40, 40, device="cuda")
    compiled = torch.compile(flex_attention, fullgraph=True, backend=backend)

    def plain(q, k, v, table):
        return plain_flex(q, k, v, score_mod=score_mods(table)[2], visible=torch.ones(40, 40).tril().bool())

    inputs = leaves(torch.float32, *[(2, 4, 40, 16)] * 3, (4, 8))
    compare(lambda q, k, v, table: compiled(q, k, v, score_mods(table)[2], block_mask), plain, inputs, backend)


@pytest.mark.needs("torch>=2.13")
def test_varlen_attn():
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    for seed in range(6):
        rng = seeded(seed)
        lengths = [rng.randint(1, 30) for _ in range(3)]
        edges, window = int32([0, *accumulate(lengths)]), rng.choice([(-1, -1), (-1, 0), (4, 0)])
        kernel = partial(varlen_attn, cu_seq_q=edges, cu_seq_k=edges, max_q=30, max_k=30, window_size=window, scale=0.3)
        plain = partial(formula.packed, q_lengths=lengths, k_lengths=lengths, window_size=window, softmax_scale=0.3)
        q, k, v = leaves(
            rng.choice([torch.float32, torch.bfloat16]), (sum(lengths), 4, 16), *[(sum(lengths), 2, 16)] * 2
        )
        compare(partial(kernel, enable_gqa=True), plain, [q, k, v], seed)
        lse = kernel(q, k, v, enable_gqa=True, return_aux=AuxRequest(lse=True))[1]
        first = (each[None, : lengths[0]].detach().cpu().double() for each in (q, k))
        expected = formula.scores(*first, 0.3, window_size=window).logsumexp(-1)[0]
        assert_close(lse[:, : lengths[0]].cpu().double(), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="enable_gqa"):
        kernel(q, k, v)
