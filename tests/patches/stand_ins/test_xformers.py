"""xformers' attention and its masks against float64 formulas."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import attention_formula as formula
import autopatch
from attention_formula import seeded
from formulas import DEVICE, compare, leaves

pytestmark = [pytest.mark.patched, pytest.mark.usefixtures("target")]


def masks(q_lengths, k_lengths):
    """Yields each mask with whether it is block-diagonal, and what a query sees of keys this far ahead of its own."""
    from xformers.ops.fmha import attn_bias

    blocks = attn_bias.BlockDiagonalMask.from_seqlens(q_lengths, k_lengths)
    bottom_right = attn_bias.LowerTriangularFromBottomRightMask()
    yield attn_bias.LowerTriangularMask(), False, lambda top, bottom: top <= 0
    yield bottom_right, False, lambda top, bottom: bottom <= 0
    yield bottom_right.make_local_attention(3), False, lambda top, bottom: -3 < bottom <= 0
    yield attn_bias.LocalAttentionFromBottomRightMask(1, 2), False, lambda top, bottom: -1 <= bottom <= 2
    yield blocks, True, lambda top, bottom: True
    yield blocks.make_causal(), True, lambda top, bottom: top <= 0
    yield attn_bias.BlockDiagonalCausalMask.from_seqlens(q_lengths, k_lengths), True, lambda top, bottom: top <= 0
    yield blocks.make_causal_from_bottomright().to("cuda"), True, lambda top, bottom: bottom <= 0
    yield blocks.make_local_attention(3), True, lambda top, bottom: -3 < top <= 0
    yield blocks.make_local_attention_from_bottomright(2), True, lambda top, bottom: -2 < bottom <= 0


def bias_of(sees, q_lengths, k_lengths):
    blocks = [
        torch.tensor([[sees(j - i, j - i - (keys - queries)) for j in range(keys)] for i in range(queries)])
        for queries, keys in zip(q_lengths, k_lengths, strict=True)
    ]
    return torch.block_diag(*blocks).double().log()


@pytest.mark.parametrize("seed", range(4))
def test_masks(seed):
    from xformers.ops import memory_efficient_attention

    rng = seeded(seed)
    q_lengths = [rng.randint(1, 9) for _ in range(3)]
    k_lengths = [length + rng.randint(0, 4) * (seed % 2) for length in q_lengths]
    dtype = torch.bfloat16 if seed > 1 else torch.float32
    inputs = leaves(dtype, (1, sum(q_lengths), 2, 16), *[(1, sum(k_lengths), 2, 16)] * 2)
    for mask, has_blocks, sees in masks(q_lengths, k_lengths):
        bias = bias_of(sees, *([q_lengths, k_lengths] if has_blocks else [[sum(q_lengths)], [sum(k_lengths)]]))
        assert_close(mask.materialize(bias.shape, torch.float64), bias)
        kernel = partial(memory_efficient_attention, attn_bias=mask, scale=0.3)
        compare(kernel, partial(formula.attention, bias=bias, softmax_scale=0.3), inputs, mask)


@pytest.mark.parametrize("heads", [(), (4,), (2, 2)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_layouts_and_a_bias_that_learns(heads, is_causal):
    from xformers.ops import LowerTriangularMask, memory_efficient_attention

    def kernel(q, k, v, bias):
        return memory_efficient_attention(q, k, v, LowerTriangularMask().add_bias(bias) if is_causal else bias)

    def plain(q, k, v, bias):
        parts = (each.reshape(2, 140, -1, each.size(-1)) for each in (q, k, v))
        return formula.attention(*parts, causal=is_causal, bias=bias.reshape(2, -1, 140, 140)).reshape(v.shape)

    shapes = [(2, 140, *heads, 16), (2, 140, *heads, 16), (2, 140, *heads, 8), (2, *heads, 140, 140)]
    compare(kernel, plain, leaves(torch.float32, *shapes), heads)


def test_batches_of_different_lengths_are_joined_and_split():
    from xformers.ops import fmha

    batches = [torch.randn(2, 3, 1, 16, device=DEVICE), torch.randn(1, 5, 1, 16, device=DEVICE)]
    mask, x = fmha.BlockDiagonalMask.from_tensor_list(batches)
    found = mask.split(fmha.memory_efficient_attention(x, x, x, mask))
    expected = [formula.attention(*[batch.cpu().double()] * 3).float() for batch in batches]
    assert_close([each.cpu() for each in found], expected)


def test_a_mask_of_the_scripts_own_is_refused():
    from xformers import ops

    x, mask = torch.randn(1, 3, 1, 16, device=DEVICE), type("Mine", (ops.LowerTriangularMask,), {})()
    with pytest.raises(autopatch.AutopatchError, match=r"xformers.*attn_bias of Mine"):
        ops.memory_efficient_attention(x, x, x, mask)


def test_the_other_operators():
    from xformers import ops

    rows, mlp = torch.tensor([2, 0]), ops.SwiGLU(4, 6).cuda()
    w12, b12, w3, b3 = (each.detach().cpu().double() for each in mlp.parameters())

    def plain_mlp(x, y):
        gate, up = ((x + y) @ w12.T + b12).chunk(2, -1)
        return (gate * gate.sigmoid() * up) @ w3.T + b3

    cases = [
        (lambda x, y: mlp(x + y), plain_mlp),
        (
            lambda x, y: ops.index_select_cat([x, y], [rows.cuda()] * 2),
            lambda x, y: torch.cat([x[rows], y[rows]]).flatten(),
        ),
        (
            lambda x, y: ops.scaled_index_add(x.clone(), rows.cuda(), y[:2], y[2], 0.5),
            lambda x, y: x + 0.5 * y[2] * torch.stack([y[1], 0 * y[1], y[0]]),
        ),
    ]
    for index, (kernel, plain) in enumerate(cases):
        compare(kernel, plain, leaves(torch.float32, (3, 4), (3, 4)), index)
    assert list(mlp.state_dict()) == ["w12.weight", "w12.bias", "w3.weight", "w3.bias"]
