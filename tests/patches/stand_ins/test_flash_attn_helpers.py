"""flash-attn's padding, rotary, norm and cross-entropy helpers against float64 formulas."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import attention_formula as formula
from attention_formula import int32, seeded
from formulas import DEVICE, compare, leaves

pytestmark = [pytest.mark.patched, pytest.mark.usefixtures("target")]


def tables(rows, half, dtype=torch.float32):
    angles = torch.rand(rows, half) * 6
    return angles.cos().to(DEVICE, dtype), angles.sin().to(DEVICE, dtype)


def test_padding():
    from flash_attn import bert_padding

    for seed in range(5):
        seeded(seed)
        mask = torch.rand(3, 7) < 0.6
        (x,) = leaves(torch.float32, (3, 7, 2, 4))
        _, indices, cu_seqlens, longest, used = bert_padding.unpad_input(x, mask.to(DEVICE))
        assert cu_seqlens.dtype == torch.int32 and cu_seqlens.tolist() == [0, *mask.sum(1).cumsum(0).tolist()]
        assert (longest, used.tolist()) == (mask.sum(1).max(), mask.sum(1).tolist())
        compare(lambda x, m=mask: bert_padding.unpad_input(x, m.to(DEVICE))[0], lambda x, m=mask: x[m], [x], seed)
        repad = partial(bert_padding.pad_input, indices=indices, batch=3, seqlen=7)
        compare(lambda x, m=mask, f=repad: f(x[m.to(DEVICE)]), lambda x, m=mask: x * m[..., None, None], [x], seed)
    x, lengths = torch.arange(8.0, device=DEVICE).view(2, 4), int32([[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, _, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (tokens.tolist(), cu_seqlens.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.patched(options=["--set", "flash_attn_version=2.5.0"], library="torch")
@pytest.mark.slow
def test_an_older_release_unpads_into_four_values():
    import flash_attn
    from flash_attn.bert_padding import unpad_input

    assert flash_attn.__version__ == "2.5.0"
    assert len(unpad_input(torch.ones(1, 2, 3), torch.ones(1, 2))) == 4


def test_rotary():
    from flash_attn.layers.rotary import apply_rotary_emb, apply_rotary_emb_torch
    from flash_attn.ops.triton.rotary import apply_rotary

    for seed in range(16):
        rng = seeded(seed)
        dtype, interleaved = rng.choice([torch.float32, torch.bfloat16]), rng.random() < 0.5
        cos, sin = tables(20, rng.choice([2, 8]), rng.choice([dtype, torch.float32]))
        offsets = rng.choice([0, 3, int32([1, 5])])
        positions = torch.as_tensor(offsets).cpu().expand(2)[:, None] + torch.arange(6)
        plain = partial(formula.rotated, cos=cos, sin=sin, interleaved=interleaved, positions=positions)
        kernel = partial(apply_rotary_emb, cos=cos, sin=sin, interleaved=interleaved, seqlen_offsets=offsets)
        inputs = leaves(dtype, (2, 6, 3, 16))
        compare(kernel, plain, inputs, seed)
        compare(lambda x, f=kernel: f(x.clone(), inplace=True), plain, inputs, seed)
        packed = partial(kernel, cu_seqlens=int32([0, 6, 12]), max_seqlen=6)
        compare(lambda x, f=packed: f(x.flatten(0, 1)).view(x.shape), plain, inputs, seed)
        rows = {"cos": cos[positions.to(DEVICE)].to(dtype), "sin": sin[positions.to(DEVICE)].to(dtype)}
        compare(partial(apply_rotary_emb_torch, interleaved=interleaved, **rows), plain, inputs, seed)
        x = kernel(inputs[0].detach())
        assert apply_rotary(x, cos, sin, offsets, interleaved=interleaved, inplace=True, conjugate=True) is x
        assert_close(x, inputs[0], atol=0.05, rtol=0.05)


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("layout", ["qkv", "side by side", "q and kv"])
def test_rotary_module(layout, scale_base):
    from flash_attn.layers.rotary import RotaryEmbedding

    module = RotaryEmbedding(8, 100.0, scale_base=scale_base, device="cuda")
    places, channels = torch.arange(7.0, dtype=torch.float64)[:, None], torch.arange(0, 8, 2) / 8
    growth = ((channels + 0.4) / 1.4) ** ((places - 3) / scale_base) if scale_base else 1
    angles, positions = places / 100**channels, torch.arange(2, 7)[None]

    def plain(x):
        q, k = (
            formula.rotated(x[:, :, index], angles.cos() * scale, angles.sin() * scale, False, positions)
            for index, scale in enumerate([growth, 1 / growth])
        )
        return torch.stack([q, k, x[:, :, 2]], 2)

    def kernel(leaf):
        x = leaf.clone(memory_format=torch.contiguous_format)
        if layout == "q and kv":
            q, kv = x.split([1, 2], 2)
            q, kv = module(q[:, :, 0], kv, seqlen_offset=2)
            result = torch.cat([q[:, :, None], kv], 2)
        else:
            result = module(x if layout == "qkv" else x.flatten(2, 3), seqlen_offset=2, num_heads_q=2).view(x.shape)
        assert torch.equal(x, result), "it rotates in place"
        return result

    compare(kernel, plain, leaves(torch.float32, (1, 5, 3, 2, 16)), layout)
    assert not module.state_dict()


def normalised(x, weight, bias, is_rms, eps=1e-3):
    x = x if is_rms else x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight + (0 if bias is None else bias)


@pytest.mark.parametrize("seed", range(12))
def test_norm_with_dropout_and_residual(seed):
    from flash_attn.ops.triton.layer_norm import layer_norm_fn, rms_norm_fn

    rng = seeded(seed)
    is_rms, is_centred, dropout = rng.random() < 0.5, rng.random() < 0.3, rng.choice([0.0, 0.25])
    maybe = [rng.choice([None, shape]) for shape in [(24,), (2, 5, 24), (2, 5, 24), (24,)]]
    inputs = leaves(rng.choice([torch.float32, torch.bfloat16]), (2, 5, 24), (24,), *maybe)
    rowscale = torch.rand(2, 5, device=DEVICE) if inputs[4] is None and rng.random() < 0.5 else None

    def results(*inputs):
        torch.manual_seed(seed)
        options = {"dropout_p": dropout, "rowscale": rowscale, "zero_centered_weight": is_centred}
        function = rms_norm_fn if is_rms else layer_norm_fn
        return function(*inputs, eps=1e-3, prenorm=True, return_dropout_mask=True, **options)

    masks = [1 if mask is None else mask.cpu() / (1 - dropout) for mask in results(*inputs)[-2:]]
    assert not dropout or 0.6 < (masks[0] > 0).double().mean() < 0.9

    def plain(x, weight, bias, residual, x1, weight1):
        total = x * masks[0] * (1 if rowscale is None else rowscale.cpu()[..., None])
        total = total + (0 if x1 is None else x1 * masks[1]) + (0 if residual is None else residual)
        outputs = [normalised(total, weight + is_centred, bias, is_rms)]
        outputs += [] if weight1 is None else [normalised(total, weight1 + is_centred, None, is_rms)]
        return torch.stack([*outputs, total])

    compare(lambda *inputs: torch.stack(results(*inputs)[:-2]), plain, inputs, seed)


def test_the_other_norms():
    from flash_attn.ops import activations, layer_norm, rms_norm
    from flash_attn.ops.triton.layer_norm import RMSNorm, layer_norm_linear_fn

    def called(module, *inputs, weight):
        return torch.func.functional_call(module.to(DEVICE).eval(), {"weight": weight}, inputs)

    def rms(x, w, r):
        return normalised(x + r, w, None, True)

    cases = [
        (lambda x, w, r: layer_norm.layer_norm(x + r, w, w, 1e-3), lambda x, w, r: normalised(x + r, w, w, False)),
        (lambda x, w, r: rms_norm.rms_norm(x + r, w, 1e-3), rms),
        (lambda x, w, r: called(rms_norm.RMSNorm(8, 1e-3), x + r, weight=w), rms),
        (lambda x, w, r: called(RMSNorm(8, 1e-3, dropout_p=0.5), x, r, weight=w), rms),
        (lambda x, w, r: called(rms_norm.DropoutAddRMSNorm(8, p=0.5, eps=1e-3), x, r, weight=w), rms),
        (
            lambda x, w, r: called(layer_norm.DropoutAddLayerNorm(8, True, eps=1e-3), x, r, weight=w)[0],
            lambda x, w, r: normalised(x + r, w, None, False),
        ),
        (
            lambda x, w, r: rms_norm.dropout_add_rms_norm(x, r, w, None, 0.0, 1e-3, layerscale=w),
            lambda x, w, r: rms(x * w, w, r),
        ),
        (
            lambda x, w, r: layer_norm_linear_fn(x, w, None, r, w, r, 1e-3, is_rms_norm=True),
            lambda x, w, r: rms(x, w, r) @ r.T + w,
        ),
        (lambda x, w, r: activations.swiglu(x * w, r), lambda x, w, r: x * w * (x * w).sigmoid() * r),
    ]
    for index, (kernel, plain) in enumerate(cases):
        compare(kernel, plain, leaves(torch.float32, (8, 8), (8,), (8, 8)), index)
    x = torch.ones(2, 8, device=DEVICE, dtype=torch.bfloat16)
    output, total = RMSNorm(8, device="cuda")(x, prenorm=True, residual_in_fp32=True)
    assert (output.dtype, total.dtype) == (torch.bfloat16, torch.float32)


def plain_loss(logits, labels, label_smoothing, logit_scale, lse_square_scale, reduction):
    logits, counted = logits * logit_scale, labels != -100
    lse, at_label = logits.logsumexp(-1), logits[range(len(labels)), labels.clamp(min=0)]
    losses = lse - (1 - label_smoothing) * at_label - label_smoothing * logits.mean(-1) + lse_square_scale * lse**2
    losses = losses * counted
    return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)


def compare_losses(group=None):
    from flash_attn.losses.cross_entropy import CrossEntropyLoss

    for seed in range(10):
        rng = seeded(seed)
        labels = torch.randint(12, (9,)).index_fill(0, torch.tensor([2]), -100)
        options = {
            "label_smoothing": rng.choice([0.0, 0.1]), "logit_scale": rng.choice([1.0, 0.7]),
            "lse_square_scale": rng.choice([0.0, 0.01]), "reduction": rng.choice(["mean", "sum", "none"]),
        }  # fmt: skip
        kernel = partial(CrossEntropyLoss(**options, process_group=group), target=labels.to(DEVICE))
        shares = list(torch.randn(9, 12).chunk(1 if group is None else 2, 1))
        rank = 0 if group is None else dist.get_rank()

        def plain(own, shares=shares, rank=rank, labels=labels, options=options):
            whole = torch.cat([own if index == rank else share.double() for index, share in enumerate(shares)], 1)
            return plain_loss(whole, labels, **options)

        dtype = torch.float32 if group else rng.choice([torch.float32, torch.bfloat16])
        compare(kernel, plain, [shares[rank].to(DEVICE, dtype).requires_grad_()], options, dtype=torch.float32)
    logits = torch.randn(9, 12, device=DEVICE)
    z_loss = CrossEntropyLoss(lse_square_scale=0.5, return_z_loss=True)(logits, labels.to(DEVICE))[1]
    assert_close(z_loss.cpu(), 0.5 * logits.cpu().logsumexp(-1)[labels != -100].square().mean())


def test_cross_entropy():
    compare_losses()


@pytest.mark.patched(ranks=2)
def test_cross_entropy_and_collectives_over_two_ranks():
    from flash_attn.utils.distributed import all_gather, all_reduce, reduce_scatter

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    compare_losses(dist.group.WORLD)

    rank, group = dist.get_rank(), dist.group.WORLD
    cases = [
        (all_gather, [1, 2, 2, 4], [[3, 6], [9, 12]][rank]),
        (reduce_scatter, [[3], [6]][rank], [1, 2]),
        (all_reduce, [3, 6], [rank + 1, 2 * rank + 2]),
    ]
    for collective, values, gradient in cases:
        x = (torch.tensor([1.0, 2.0], device="cuda") * (rank + 1)).requires_grad_()
        output = collective(x + 0, group)
        output.backward(torch.arange(1.0, len(output) + 1, device="cuda") * (rank + 1))
        assert (output.tolist(), x.grad.tolist()) == (values, gradient)
