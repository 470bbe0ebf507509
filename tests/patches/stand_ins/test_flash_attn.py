"""flash-attn's attention functions against float64 formulas, on seeded random shapes and options."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

import attention_formula as formula
import autopatch
from attention_formula import int32, seeded
from formulas import DEVICE, compare, leaves

pytestmark = [pytest.mark.patched, pytest.mark.usefixtures("target")]
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16]


def random_options(rng, batch, heads, version=2):
    options = {
        "causal": rng.random() < 0.5,
        "softmax_scale": rng.choice([None, 0.2]),
        "window_size": rng.choice([(-1, -1), (-1, -1), (rng.randint(0, 40), rng.randint(0, 9)), (-1, 3), (5, -1)]),
        "softcap": rng.choice([0.0, 0.0, 1.5]),
    }
    if version == 2 and rng.random() < 0.4:
        options["alibi_slopes"] = torch.rand(rng.choice([(heads,), (batch, heads)])).to(DEVICE) * 0.3
    return options


def module(version):
    import flash_attn
    import flash_attn_interface

    return flash_attn if version == 2 else flash_attn_interface


def assert_lse(found, scores, version):
    expected = scores.logsumexp(-1)
    expected = expected.masked_fill(expected.isneginf(), torch.inf) if version == 2 else expected
    assert found.dtype == torch.float32 and not found.requires_grad
    assert_close(found.cpu().double(), expected, atol=1e-4, rtol=1e-4)


def exact(*tensors):
    return [tensor.detach().cpu().double() for tensor in tensors]


@pytest.mark.parametrize("version", [2, 3])
def test_padded_batches(version):
    function = module(version).flash_attn_func
    for seed in range(24):
        rng = seeded(seed)
        batch, kv_heads, group = rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 3)
        q_len = rng.choice([1, 7, 33, 150, 300])
        kv_len, options = rng.choice([q_len, q_len, 5, 170]), random_options(rng, batch, kv_heads * group, version)
        q, k, v = leaves(rng.choice(DTYPES), (batch, q_len, kv_heads * group, 16), *[(batch, kv_len, kv_heads, 16)] * 2)
        compare(partial(function, **options), partial(formula.attention, **options), [q, k, v], f"{seed} {options}")
        output, lse, *others = function(q, k, v, return_attn_probs=True, **options)
        assert output.is_contiguous() and len(others) == 3 - version
        assert_lse(lse, formula.scores(*exact(q, k), **options), version)


@pytest.mark.parametrize("version", [2, 3])
def test_packed_sequences(version):
    for seed in range(16):
        rng = seeded(seed)
        q_lengths = [rng.choice([0, 1, 9, 20, 140]) for _ in range(rng.randint(0, 3))] + [6]
        k_lengths = rng.choice([q_lengths, [rng.choice([0, 3, 30]) for _ in q_lengths[1:]] + [8]])
        options = random_options(rng, len(q_lengths), 4, version)
        function = partial(
            module(version).flash_attn_varlen_func,
            cu_seqlens_q=int32([0, *accumulate(q_lengths)]), cu_seqlens_k=int32([0, *accumulate(k_lengths)]),
            max_seqlen_q=max(q_lengths), max_seqlen_k=max(k_lengths), **options,
        )  # fmt: skip
        q, k, v = leaves(rng.choice(DTYPES), (sum(q_lengths), 4, 16), *[(sum(k_lengths), 2, 16)] * 2)
        plain = partial(formula.packed, q_lengths=q_lengths, k_lengths=k_lengths, **options)
        compare(function, plain, [q, k, v], f"{seed} {options}")
        if "alibi_slopes" in options:
            options["alibi_slopes"] = options["alibi_slopes"].expand(len(q_lengths), -1)[-1]
        last = formula.scores(*exact(q[None, -6:], k[None, -k_lengths[-1] :]), **options)[0]
        assert_lse(function(q, k, v, return_attn_probs=True)[1][:, -6:], last, version)


def test_packed_arguments():
    two, three, edges = module(2), module(3), int32([0, 4, 10])
    padded = partial(formula.attention, causal=True)
    packed = partial(formula.packed, q_lengths=[4, 6], k_lengths=[4, 6], causal=True)
    cases = [
        (lambda x: two.flash_attn_qkvpacked_func(x, 0.0, None, True), padded),
        (lambda x: two.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], causal=True), padded),
        (lambda x: three.flash_attn_qkvpacked_func(x, None, True), padded),
        (lambda x: three.flash_attn_qkvpacked_func(x.flatten(2, 3), causal=True, num_heads_q=2), padded),
        (lambda x: two.flash_attn_varlen_qkvpacked_func(x, edges, 6, causal=True), packed),
        (lambda x: two.flash_attn_varlen_kvpacked_func(x[:, 0], x[:, 1:], edges, edges, 6, 6, causal=True), packed),
    ]
    for index, (function, plain) in enumerate(cases):
        shape = (10, 3, 2, 16) if plain is packed else (2, 10, 3, 2, 16)
        compare(function, lambda x, plain=plain: plain(*x.unbind(-3)), leaves(torch.float32, shape), index)


def test_used_lengths():
    def plain(q, k, v):
        used = formula.packed(q[[0, 1, 4, 5, 6]], k[[0, 1, 2, 4]], v[[0, 1, 2, 4]], [2, 3], [3, 1])
        return torch.zeros_like(q).index_copy(0, torch.tensor([0, 1, 4, 5, 6]), used)

    def function(q, k, v):
        edges = int32([0, 4, 10])
        return module(3).flash_attn_varlen_func(q, k, v, edges, edges, 6, 6, int32([2, 3]), int32([3, 1]))

    compare(function, plain, leaves(torch.float32, *[(10, 2, 16)] * 3), "seqused")


@pytest.mark.parametrize("q_len", [40, 160])
def test_dropout(q_len):
    """With the identity as values, the output is the weights that dropout left. That mask gives the formula."""
    seeded(0)
    q, k = leaves(torch.float32, (1, q_len, 2, 32), (1, 32, 2, 32))
    v = torch.eye(32, device=DEVICE)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()

    def function(q, k, v):
        torch.manual_seed(1)
        return module(2).flash_attn_func(q, k, v, dropout_p=0.25)

    kept = function(q, k, v).detach().cpu().transpose(1, 2) != 0
    assert 0.7 < kept.double().mean() < 0.8

    def plain(q, k, v):
        return torch.einsum("bhqk,bkhd->bqhd", formula.scores(q, k).softmax(-1) * kept / 0.75, v)

    compare(function, plain, [q, k, v], "dropout")


@pytest.mark.parametrize("version", [2, 3])
def test_decoding_with_a_cache(version):
    for seed in range(20):
        rng = seeded(seed)
        new, is_paged, options = rng.choice([1, 3]), rng.random() < 0.3, random_options(rng, 2, 4, version)
        lengths = rng.choice([[5, 5], [11, 2], [0, 13]])
        rows, left = rng.choice([[0, 1], [2, 0]]), rng.choice([[0, 0], [lengths[0] // 2, 1]])
        q, (k, v), (keys, values) = (
            torch.randn(2, new, 4, 16),
            torch.randn(2, 2, new, 2, 16),
            torch.randn(2, 3, 16, 2, 16),
        )
        caches = [each.clone().to(DEVICE) for each in (keys, values)]
        given = {"cache_seqlens": lengths[0] if lengths == [5, 5] else int32(lengths), "cache_leftpad": int32(left)}
        if is_paged:  # page 11 - n holds the nth run of four tokens
            caches = [each.view(12, 4, 2, 16).flip(0) for each in caches]
            given["block_table" if version == 2 else "page_table"] = int32(
                (11 - torch.arange(12).view(3, 4)[rows]).tolist()
            )
        else:
            given["cache_batch_idx"] = int32(rows)
        exact_q, exact_k, keys, values = exact(q, k, keys, values)
        if rng.random() < 0.6:
            angles, interleaved = torch.rand(16, rng.choice([4, 8])) * 6, rng.random() < 0.5
            given.update(rotary_cos=angles.cos().to(DEVICE), rotary_sin=angles.sin().to(DEVICE))
            given.update(rotary_interleaved=interleaved)
            turn = partial(formula.rotated, cos=angles.cos(), sin=angles.sin(), interleaved=interleaved)
            first = torch.tensor(lengths)[:, None]
            moves = options["causal"] or options["window_size"] != (-1, -1)
            exact_q = turn(exact_q, positions=first + torch.arange(new) * moves)
            exact_k = turn(exact_k, positions=first + torch.arange(new))
        output, lse, *_ = module(version).flash_attn_with_kvcache(
            q.to(DEVICE), *caches, k.to(DEVICE), v.to(DEVICE), return_softmax_lse=True, **given, **options
        )
        for index, (row, start, stop) in enumerate(zip(rows, left, lengths, strict=True)):
            keys[row, stop : stop + new], values[row, stop : stop + new] = exact_k[index], v[index]
            own = dict(options)
            if "alibi_slopes" in own:
                own["alibi_slopes"] = own["alibi_slopes"].expand(2, -1)[index]
            scores = formula.scores(exact_q[index, None], keys[row, None, start : stop + new], **own)
            expected = formula.weighted(scores, values[row, None, start : stop + new])
            assert_close(output[index, None].cpu().double(), expected, atol=1e-4, rtol=1e-4)
            assert_lse(lse[index, None], scores, version)
        found = [(each.flip(0) if is_paged else each).view(3, 16, 2, 16) for each in caches]
        assert_close(exact(*found), [keys, values], atol=1e-5, rtol=1e-5)


def test_paged_keys_for_packed_queries():
    def function(q, k, v):
        table = int32([[2, 0], [1, 3]])
        return module(2).flash_attn_varlen_func(q, k, v, int32([0, 2, 5]), int32([0, 6, 9]), 3, 6, block_table=table)

    def plain(q, k, v):
        k, v = (torch.cat([each[2], each[0, :2], each[1, :3]]) for each in (k, v))
        return formula.packed(q, k, v, [2, 3], [6, 3])

    compare(function, plain, leaves(torch.float32, (5, 2, 16), *[(4, 4, 2, 16)] * 2), "paged")


def test_autocast_changes_no_dtype():
    q = torch.randn(1, 4, 2, 16, device=DEVICE, dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.float16):
        assert module(2).flash_attn_func(q, q, q).dtype == torch.bfloat16


def test_what_cannot_be_honoured_is_named():
    q = torch.randn(1, 4, 2, 16, device=DEVICE)
    for name, value in {"qv": q, "k_descale": q[0, 0], "attention_chunk": 2}.items():
        with pytest.raises(autopatch.AutopatchError, match=f"flash-attn-3.*{name}"):
            module(3).flash_attn_func(q, q, q, **{name: value})
    with pytest.raises(autopatch.AutopatchError, match=r"flash-attn-2.*return_attn_probs"):
        module(2).flash_attn_func(q, q, q, 0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match="holds 4 tokens, and 6"):
        module(2).flash_attn_with_kvcache(q, q, q, q, q, cache_seqlens=2)


@pytest.mark.slow(target="npu")
def test_packed_sequences_compile_into_one_graph():
    def function(q, k, v, edges):
        return module.flash_attn_varlen_func(q * 2, k, v, edges, edges, 9, 9, causal=True, window_size=(3, 0))

    import flash_attn as module

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for lengths in ([4, 6], [9, 1]):
        plain = partial(formula.packed, q_lengths=lengths, k_lengths=lengths, window_size=(3, 0))
        kernel = partial(compiled, edges=int32([0, *accumulate(lengths)]))
        compare(
            kernel, lambda q, k, v, plain=plain: plain(q * 2, k, v), leaves(torch.float32, *[(10, 2, 16)] * 3), lengths
        )


@pytest.mark.slow(target="npu")
@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (3, 1), "softcap": 2.0}], ids=str)
def test_padded_batches_compile_into_one_graph(options):
    compiled = torch.compile(module(2).flash_attn_func, fullgraph=True, backend="aot_eager")
    inputs = leaves(torch.float32, (2, 9, 4, 16), *[(2, 9, 2, 16)] * 2)
    compare(partial(compiled, **options), partial(formula.attention, **options), inputs, options)
