"""torch_npu's operators give what torch's own do, and the fake refuses what the vendor's documents rule out."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fake_cann

pytestmark = [pytest.mark.patched, pytest.mark.usefixtures("npu")]


@pytest.fixture(scope="module")
def causal():
    return {"atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu(), "sparse_mode": 3}


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to("npu", dtype).requires_grad_()


def agree(found, expected, *inputs):
    upstream = torch.randn_like(found)
    results = [(one, *torch.autograd.grad(one, inputs, upstream)) if inputs else one for one in (found, expected)]
    tolerance = 1e-4 if found.dtype == torch.float32 else 2e-2
    assert_close(*results, atol=tolerance, rtol=tolerance)


def sdpa(query, key, value, seen=None, scale=1.0):
    return F.scaled_dot_product_attention(query, key, value, seen, scale=scale, enable_gqa=True)


def band(queries, keys, left=99):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries).triu(keys - queries - left).npu()


def refused(operator, cases):
    """A real device may take such a call, and give anything."""
    for says, (args, kwargs) in cases.items() if fake_cann.is_running() else ():
        with pytest.raises(RuntimeError, match=says):
            operator(*args, **kwargs)


def test_attention(causal):
    parts, attend = (random(2, 4, 3, 16), random(2, 2, 5, 16), random(2, 2, 5, 16)), torch.ops.npu.npu_fusion_attention
    for options, seen in (
        (causal, band(3, 5)),
        ({**causal, "sparse_mode": 2}, band(5, 5)[:3]),
        ({**causal, "sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0}, band(3, 5, 1)),
        ({"atten_mask": ~band(3, 5)}, band(3, 5)),
        ({"sparse_mode": 3}, None),
    ):
        agree(attend(*parts, 4, "BNSD", **options)[0], sdpa(*parts, seen), *parts)
    turned = attend(*(part.transpose(1, 2) for part in parts), 4, "BSND", scale=0.3)[0]
    agree(turned.transpose(1, 2), sdpa(*parts, scale=0.3), *parts)
    packed = [part.transpose(1, 2).flatten(0, 1) for part in parts]
    lengths = {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]}
    expected = sdpa(*parts, band(3, 5)).transpose(1, 2).flatten(0, 1)
    agree(attend(*packed, 4, "TND", **lengths, **causal)[0], expected, *parts)
    refused(attend, {
        "layout": ((*parts, 4, "BHSD"), {}),
        "one dtype": ((parts[0].half(), *parts[1:], 4, "BNSD"), {}),
        "head_num": ((*parts, 4, "BSND"), {}),
        "same device": ((*parts, 4, "BNSD"), {"atten_mask": ~band(3, 5).cpu()}),
        "bool or uint8": ((*parts, 4, "BNSD"), {"atten_mask": band(3, 5).float()}),
        "2048": ((*parts, 4, "BNSD"), {"atten_mask": ~band(3, 5), "sparse_mode": 3}),
        "fully hidden": ((*parts, 4, "BNSD"), {"atten_mask": band(3, 5)}),
        "leading 0": ((*packed, 4, "TND"), {name: [0, *ends] for name, ends in lengths.items()}),
        "not simulated": ((*parts, 4, "BNSD"), {"pse": parts[0]}),
    })  # fmt: skip


def test_attention_with_a_sink():
    query, key, value, sink = random(1, 2, 3, 16), random(1, 2, 3, 16), random(1, 2, 3, 16), random(2)
    weights = (query @ key.mT).exp()
    expected = weights / (weights.sum(-1, keepdim=True) + sink.exp().view(2, 1, 1)) @ value
    arguments, attend = (query, key, value, 2, "BNSD"), torch.ops.npu.npu_fusion_attention
    agree(attend(*arguments, sink=sink)[0], expected, query, key, value, sink)
    refused(attend, {"float32": (arguments, {"sink": sink.half()})})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAKE_NPU_CANN", "8.3.RC1")
        refused(attend, {"CANN 8.5": (arguments, {"sink": sink})})


def test_inference_attention(causal, capfd):
    query, key, value = (random(2, heads, 4, 16, dtype=torch.float16) for heads in (4, 2, 2))
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD"}
    infer = torch.ops.npu.npu_fused_infer_attention_score
    output = infer(query, key, value, **options, **causal)[0]
    agree(output, sdpa(query, key, value, band(4, 4)))
    output.sum().backward()
    assert query.grad is None and "autograd kernel was not registered" in capfd.readouterr().err
    refused(infer, {
        "one dtype": ((query.float(), key.float(), value.float()), options),
        "contiguous": ((query[:, :, :2], key, value), options),
        "numbers of heads": ((query, key, value), {**options, "num_key_value_heads": 0}),
    })  # fmt: skip


def test_norm_and_activation():
    x, weight = random(3, 8), random(8)
    agree(torch.ops.npu.npu_rms_norm(x, weight, 0.1)[0], F.rms_norm(x, [8], weight, 0.1), x, weight)
    agree(torch.ops.npu.npu_swiglu(x), F.silu(x[:, :4]) * x[:, 4:], x)
    refused(torch.ops.npu.npu_rms_norm, {"one dtype": ((x.half(), weight), {}), "2 to 8": ((x[0], weight), {})})
    refused(torch.ops.npu.npu_swiglu, {"even": ((x, 0), {})})


def test_rotation():
    x, angle = random(2, 3, 5, 8), torch.rand(1, 1, 5, 4).npu()
    for mode, join, split in (
        ("half", lambda *pair: torch.cat(pair, -1), x.chunk(2, -1)),
        ("interleave", lambda *pair: torch.stack(pair, -1).flatten(-2), (x[..., ::2], x[..., 1::2])),
    ):
        (real, imaginary), cos, sin = split, angle.cos(), angle.sin()
        expected = join(real * cos - imaginary * sin, real * sin + imaginary * cos)
        agree(torch.ops.npu.npu_rotary_mul(x, join(cos, cos), join(sin, sin), mode), expected, x)
    table = torch.ones(2, 1, 5, 8).npu()
    refused(torch.ops.npu.npu_rotary_mul, {
        "4-D": ((x, table[0], table[0]), {}),
        "does not go with": ((x, table, table, "interleave"), {}),
        "aligned": ((x.half(), table.half(), table.half()), {}),
        "below 1000": ((random(1000, 3, 5, 8), table[:1], table[:1]), {}),
    })  # fmt: skip


@torch.no_grad()
def test_grouped_matmul():
    x, weights = random(5, 16, dtype=torch.float16), random(3, 32, 16, dtype=torch.float16).mT
    expected, counts = torch.cat([x[:2] @ weights[0], x[2:] @ weights[2]]), torch.tensor([2, 0, 3]).npu()
    options = {"split_item": 2, "group_type": 0, "group_list": counts.cumsum(0)}
    multiply = torch.ops.npu.npu_grouped_matmul
    agree(multiply([x], [weights], **options)[0], expected)
    agree(multiply([x], list(weights), **{**options, "group_list": counts}, group_list_type=1)[0], expected)
    along_k = {**options, "split_item": 3, "group_type": 2}
    products = [left.T @ right for left, right in zip(x.split([2, 0, 3]), expected.split([2, 0, 3]), strict=True)]
    agree(multiply([x.T], [expected], **along_k)[0], torch.stack(products))
    refused(multiply, {
        "cover x": (([x], [weights]), {**options, "group_list": counts}),
        "int64": (([x], [weights]), {**options, "group_list": counts.int()}),
        "float32 only": (([x.float()], list(weights.float())), options),
        "x is transposed": (([x.T.contiguous()], [expected]), along_k),
        "not transposed": (([x.T.contiguous().T], [weights]), options),
    })  # fmt: skip


def test_the_vendors_schemas_refuse_a_wrong_call():
    x = random(1, 2, 3, 16)
    with pytest.raises(RuntimeError, match=r"(?s)pre_tokens.*gen_mask_parallel"):
        torch.ops.npu.npu_fusion_attention(x, x, x, 2, "BNSD", pre_tokens=1)
    with pytest.raises(RuntimeError, match="Expected a value of type"):
        torch.ops.npu.npu_fusion_attention(x, x, x, 2, "TND", actual_seq_qlen=[1.5])


@pytest.mark.parametrize("kernel", ["attention", "rms_norm", "rotary", "swiglu"])
def test_a_second_derivative_of_a_fused_operator_is_refused(kernel):
    from autopatch import AutopatchError
    from autopatch.kernels import attention, norm, rotary, swiglu

    x = random(1, 2, 3, 16)
    output = {
        "attention": lambda: attention.attend(x, x, x, attention.AttentionOptions(0.3)),
        "rms_norm": lambda: norm.rms_norm(x, x[0, 0, 0], 1e-6),
        "rotary": lambda: rotary.rotate(x, *torch.ones(2, 1, 1, 3, 16, device=x.device), bound=1),
        "swiglu": lambda: swiglu.swiglu(x, x),
    }[kernel]()
    with pytest.raises(AutopatchError, match="no second derivatives"):
        torch.autograd.grad(output.sum(), x, create_graph=True)
