"""The kernels on each device, beside float64 formulas, on seeded random requests."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fake_cann
from autopatch.base import outcomes
from autopatch.kernels import loss
from autopatch.kernels.attention import AttentionOptions, Packing, attend, attend_packed, padding
from autopatch.kernels.grouped import grouped_matmul, grouped_matmul_by_ends
from autopatch.kernels.norm import rms_norm
from autopatch.kernels.rotary import rotate
from autopatch.kernels.swiglu import swiglu, swiglu_of_halves
from formulas import DEVICE, TOLERANCE, compare, leaves
from formulas import attention as formula

pytestmark = [pytest.mark.patched(options=None), pytest.mark.usefixtures("target")]  # the kernels need no rule
FUSED_OPERATORS = (
    "npu_fusion_attention", "npu_fused_infer_attention_score", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu",
    "npu_grouped_matmul",
)  # fmt: skip
DTYPES = [dtype for dtype in TOLERANCE if DEVICE != "npu" or dtype != torch.float64]


def random_request(seed, dtypes):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    batch, groups, queries = pick.choice([1, 2]), pick.choice([1, 2]), pick.choice([1, 1, 2, 17, 128, 129, 270])
    heads, keys = groups * pick.choice([1, 3]), max(1, queries + pick.choice([0, 0, 0, 1, 150, -1, -140]))
    width, value_width = pick.choice([(16, 16), (16, 16), (6, 6), (12, 8), (8, 12)])
    future = torch.ones(1, 1, queries, keys, dtype=torch.bool).triu(keys - queries + 1)
    padded = torch.arange(keys) < torch.randint(keys + 1, (batch, 1, 1, 1))
    masks = [
        future,
        future | padded,
        padded,
        torch.rand(1, heads, queries, keys) < 0.5,
        torch.rand(1, 1, queries, 1) < 0.5,
    ]
    options = AttentionOptions(
        scale=pick.choice([0.1, 0.3]),
        left=pick.choice([None, None, None, 0, 5, 140]),
        right=pick.choice([None, 0, 0, 0, 3]),
        attn_mask=pick.choice(masks) if pick.random() < 0.5 else None,
    )
    shapes = [(batch, heads, queries, width), (batch, groups, keys, width), (batch, groups, keys, value_width)]
    shapes.append(pick.choice([(1, heads, queries, keys), (batch, 1, 1, keys)]) if pick.random() < 0.2 else None)
    shapes.append((heads,) if pick.random() < 0.2 else None)
    return leaves(pick.choice(dtypes), *shapes), options


def compare_attention(seed, dtypes, twice=False, **keywords):
    inputs, options = random_request(seed, dtypes)

    def run(function, *parts):
        hidden = None if options.attn_mask is None else options.attn_mask.to(parts[0].device)
        return function(*parts[:3], replace(options, attn_mask=hidden, bias=parts[3], sinks=parts[4]))

    compare(partial(run, partial(attend, **keywords)), partial(run, formula), inputs, f"seed {seed}", twice=twice)


def over_seeds(count, action, **least_calls):
    """On the fake NPU, each fused operator that is named must be reached that often, and the others not at all."""
    before = fake_cann.operators.copy()
    for seed in range(count):
        torch.manual_seed(seed)
        action(seed)
    if fake_cann.is_running():
        calls = {name.replace(" ", "_"): count for name, count in (fake_cann.operators - before).items()}
        assert all(calls.get(name, 0) >= least for name, least in least_calls.items()), calls
        for name in calls.keys() & set(FUSED_OPERATORS):
            assert any(wanted.startswith(name) for wanted in least_calls), name


def test_training_attention():
    action = partial(compare_attention, dtypes=DTYPES)
    over_seeds(400, action, npu_fusion_attention_BNSD=150, npu_fusion_attention_sink=25)


def test_inference_attention():
    with torch.no_grad():
        action = partial(compare_attention, dtypes=[torch.bfloat16, torch.float16, torch.float32], inference=True)
        over_seeds(250, action, npu_fused_infer_attention_score=35, npu_fusion_attention=35)


def test_the_inference_operator_is_never_used_for_gradients():
    over_seeds(40, partial(compare_attention, dtypes=[torch.bfloat16], inference=True), npu_fusion_attention=10)


def test_padded_sequences_one_by_one(monkeypatch):
    def action(seed):
        pick = random.Random(seed)
        tokens, edges = pick.randint(2, 30), torch.randint(30, (2, 3, 1, 1, 1))
        start, stop = (edges % tokens).sort(0).values
        hidden = (torch.arange(tokens) < start) | (torch.arange(tokens) > stop)
        options = AttentionOptions(0.3, pick.choice([None, None, 0, 2, 9]), pick.choice([None, 0, 0, 3]), hidden)
        has_sinks = pick.random() < 0.3

        def one_by_one(query, key, value, sinks):
            request = replace(options, attn_mask=hidden.to(DEVICE), sinks=sinks)
            return padding.attend(attend, query, key, value, request, padding.real_keys(query, key, request))

        inputs = leaves(
            torch.float32, (3, 4, tokens, 8), (3, 2, tokens, 8), (3, 2, tokens, 6), (4,) if has_sinks else None
        )
        compare(
            one_by_one, lambda *parts: formula(*parts[:3], replace(options, sinks=parts[3])), inputs, f"seed {seed}"
        )

    monkeypatch.setattr(padding, "SHORTEST", 0)
    over_seeds(80, action, npu_fusion_attention=80)
    inputs = torch.zeros(2, 1, 1, 3, 8)
    for with_gap in ([False, True, False], [True] * 3):
        assert (
            padding.real_keys(*inputs, AttentionOptions(1, attn_mask=torch.tensor(with_gap)[None, None, None])) is None
        )


def test_blank_rows_are_those_of_the_whole_mask():
    for seed in range(200):
        (query, key, *_), options = random_request(seed, [torch.float32])
        sizes = query.size(2), key.size(2)
        if options.attn_mask is not None:
            found, expected = torch.broadcast_tensors(
                options.blank_rows(*sizes), options.mask(*sizes, "cpu").all(-1, True)
            )
            assert torch.equal(found, expected), seed


@pytest.mark.parametrize("keys", [1100, 1107])
def test_one_changed_entry_of_a_long_causal_mask_is_seen(keys):
    causal = torch.ones(2, 1, 1100, keys, dtype=torch.bool).triu(keys - 1099)

    def read(mask):
        options = AttentionOptions(1, attn_mask=mask.to(DEVICE)).with_causal_mask_as_window(1100, keys)
        return options.right, options.attn_mask is None

    assert read(causal) == (0, True)
    for row in (0, 512, 1098):
        for later, right in ((0, 0), (1, None)):  # hides the query's own key, or shows the next
            changed = causal.clone()
            changed[1, 0, row, row + keys - 1100 + later].logical_not_()
            assert read(changed) == (right, False)


def compare_packed(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [pick.choice([0, 1, 3, 20, 20, 140]) for _ in range(pick.randint(0, 3))] + [2]
    key_lengths = [length + pick.choice([0, 4]) for length in lengths] if pick.random() < 0.3 else lengths
    gap = pick.choice([0, 0, 3])
    packings = [
        Packing([sum(sizes[:n]) + n * gap for n in range(len(sizes))], sizes) for sizes in (lengths, key_lengths)
    ]
    queries, keys = (sum(sizes) + len(sizes) * gap for sizes in (lengths, key_lengths))
    options = AttentionOptions(0.3, left=pick.choice([None, 4]), right=pick.choice([None, 0, 0]))

    def plain(query, key, value, sinks):
        output = torch.zeros(queries, 4, 8, dtype=torch.float64)
        for start, length, key_start, key_length in zip(*packings[0], *packings[1], strict=True):
            rows, columns = slice(start, start + length), slice(key_start, key_start + key_length)
            parts = (part.transpose(0, 1)[None] for part in (query[rows], key[columns], value[columns]))
            output[rows] = formula(*parts, replace(options, sinks=sinks))[0].transpose(0, 1)
        return output

    inputs = leaves(torch.float32, (queries, 4, 12), (keys, 2, 12), (keys, 2, 8), pick.choice([None, (4,)]))

    def kernel(query, key, value, sinks):
        return attend_packed(query, key, value, *packings, replace(options, sinks=sinks))

    compare(kernel, plain, inputs, f"seed {seed}")


def test_packed_attention():
    over_seeds(80, compare_packed, npu_fusion_attention_TND=20)


def test_dropout_keeps_the_mean_and_backward_repeats_it():
    torch.manual_seed(0)
    # With the identity as values the output is the weights, dropped ones included.
    query, key = leaves(torch.float32, (1, 2, 300, 300), (1, 1, 300, 300))
    value = torch.eye(300, device=DEVICE)[None, None].requires_grad_()
    options = AttentionOptions(0.05, right=0, dropout=0.25)
    weights = attend(query, key, value, options).cpu()
    undropped = formula(query.cpu(), key.cpu(), value.detach().cpu(), options)
    kept = weights != 0
    assert (kept.sum() / (undropped != 0).sum()).item() == pytest.approx(0.75, abs=0.01)

    upstream, state = torch.randn_like(weights), torch.get_rng_state()
    found = torch.autograd.grad(weights, [query, key, value], upstream)
    assert torch.equal(state, torch.get_rng_state())
    expected = (undropped * kept / 0.75) @ value.cpu()
    torch.testing.assert_close(weights, expected)
    torch.testing.assert_close(
        found, torch.autograd.grad(expected, [query, key, value], upstream), rtol=1e-4, atol=1e-4
    )


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for part in result if isinstance(result, tuple) else [result]:
            if type(part) is torch.Tensor and not part.is_meta:
                self.elements = max(self.elements, part.untyped_storage().nbytes() // part.element_size())
        return result


def test_no_tensor_is_as_large_as_the_scores_or_as_repeated_keys():
    padding, sinks = torch.zeros(1, 1, 1, 2048, dtype=torch.bool, device=DEVICE), torch.zeros(4, device=DEVICE)
    requests = [{}, {"dropout": 0.1}, {"left": 100}, {"attn_mask": padding}, {"sinks": sinks}]
    if DEVICE == "npu":
        pytest.skip("with padding, the operator takes a square mask")
    for request in requests:
        for queries, limit in [(2048, 2048 * 2048 * (1 if DEVICE == "cpu" else 4)), (1, 4 * 2048 * 16)]:
            inputs = leaves(torch.float32, (1, 4, queries, 16), (1, 1, 2048, 16), (1, 1, 2048, 16))
            with Largest() as largest:
                attend(*inputs, AttentionOptions(0.2, right=0, **request)).sum().backward()
            assert largest.elements < limit, (request, queries)


def compare_norm(seed, dtypes=DTYPES, **keywords):
    def plain(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * weight

    pick = random.Random(seed)
    shape = pick.choice([(7,), (0, 7), (5, 1), (3, 2, 64), (2, 3, 4, 5)])
    inputs = leaves(pick.choice(dtypes), shape, shape[-1:])
    compare(partial(rms_norm, eps=1e-3), plain, inputs, f"seed {seed}", **keywords)


def test_rms_norm():
    over_seeds(60, compare_norm, npu_rms_norm=20)


def compare_rotary(seed, dtypes=DTYPES, **keywords):
    pick = random.Random(seed)
    batch, heads, tokens, width = (pick.choice(sizes) for sizes in ([1, 2], [1, 3], [1, 5], [2, 6, 16, 32]))
    interleaved, tables = pick.random() < 0.4, pick.choice([1, batch])
    shapes = pick.choice(
        [
            [(batch, heads, tokens, width), (tables, 1, tokens, width)],
            [(batch, tokens, heads, width), (tables, tokens, 1, width)],
        ]
    )
    x, cos, sin = leaves(pick.choice(dtypes), *shapes, shapes[1])
    partner = torch.arange(width) ^ 1 if interleaved else torch.arange(width).roll(width // 2)
    sign = torch.where(partner > torch.arange(width), -1, 1)
    fixed = [] if pick.random() < 0.3 else [cos.detach(), sin.detach()]  # or the angles are learnt

    def plain(x, *learnt):
        cos, sin = learnt or (table.cpu().double() for table in fixed)
        return x * cos + sign * x[..., partner] * sin

    def kernel(*parts):
        return rotate(*parts, *fixed, interleaved=interleaved)

    inputs = [x] if fixed else [x, cos, sin]
    if keywords:  # it is linear, so its own second derivative would be none
        compare(lambda *parts: kernel(*parts).sin(), lambda *parts: plain(*parts).sin(), inputs, seed, **keywords)
    else:
        compare(kernel, plain, inputs, f"seed {seed}")


def test_rotary():
    over_seeds(150, compare_rotary, npu_rotary_mul=60)


def compare_swiglu(seed, dtypes=DTYPES, **keywords):
    def plain(gate, up):
        return gate / (1 + (-gate).exp()) * up

    pick = random.Random(seed)
    shape, dtype = pick.choice([(6,), (0, 4), (3, 2), (2, 5, 32)]), pick.choice(dtypes)
    compare(swiglu, plain, leaves(dtype, shape, shape), f"seed {seed}", **keywords)
    compare(swiglu_of_halves, lambda both: plain(*both.chunk(2, -1)), leaves(dtype, shape), f"seed {seed}", **keywords)


def test_swiglu():
    over_seeds(40, compare_swiglu, npu_swiglu=40)


def compare_grouped(seed, dtypes=DTYPES, **keywords):
    pick = random.Random(seed)
    counts = [pick.choice([0, 0, 1, 7]) for _ in range(pick.choice([1, 4]))]
    owner, is_stacked = torch.repeat_interleave(torch.tensor(counts)), pick.random() < 0.6
    ends = torch.tensor(counts).cumsum(0).to(DEVICE)
    multiply, groups = (grouped_matmul, counts) if seed % 2 else (grouped_matmul_by_ends, ends)
    compare(
        lambda tokens, matrices: multiply(tokens, matrices if is_stacked else matrices.unbind(), groups),
        lambda tokens, matrices: torch.einsum("tk,tkn->tn", tokens, matrices[owner]),
        leaves(pick.choice(dtypes), (sum(counts), 6), (len(counts), 6, 5)),
        f"seed {seed}",
        **keywords,
    )


def test_grouped_product():
    over_seeds(80, compare_grouped, npu_grouped_matmul=60)
    over_seeds(10, partial(compare_grouped, dtypes=[torch.float32], twice=True), npu_grouped_matmul=10)


def compare_loss(seed, dtypes=DTYPES, **keywords):
    pick = random.Random(seed)
    batch, tokens, vocabulary = pick.choice([1, 2]), pick.choice([2, 9, 150]), pick.choice([2, 50, 9000])
    dtype, reduction, smoothing = pick.choice(dtypes), pick.choice(["mean", "sum", "none"]), pick.choice([0, 0, 0.2])
    is_shifted, is_capped, is_widened = (pick.random() < 0.5 for _ in range(3))
    ignored, made = pick.choice([-100, 1]), []
    targets = torch.randint(vocabulary, (batch * (tokens - is_shifted),))
    targets[1:][torch.rand(len(targets) - 1) < pick.choice([0, 0.4, 1])] = ignored
    targets[0] = 0

    def prepared(logits):
        logits = (logits[:, :-1] if is_shifted else logits) * 0.5
        return (2 * torch.tanh(logits / 2) if is_capped else logits).reshape(-1, vocabulary)

    def kernel(*operands):
        made.append(loss.linear(*operands))
        logits = prepared(made[0]).to(torch.promote_types(dtype, torch.float32) if is_widened else dtype)
        options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        return F.cross_entropy(logits, targets.to(DEVICE), **options)

    def plain(hidden, weight, bias):
        logits, counts = prepared(hidden @ weight.T + (0 if bias is None else bias)), targets != ignored
        wanted = F.one_hot(targets * counts, vocabulary).double() * (1 - smoothing) + smoothing / vocabulary
        losses = (logits.exp().sum(1).log() - (wanted * logits).sum(1)) * counts
        return losses if reduction == "none" else losses.sum() / (counts.sum() if reduction == "mean" else 1)

    inputs = leaves(dtype, (batch, tokens, 6), (vocabulary, 6), pick.choice([None, (vocabulary,)]))
    result = torch.promote_types(dtype, torch.float32) if is_widened else dtype
    compare(kernel, plain, inputs, f"seed {seed}", dtype=result, **keywords)
    assert keywords or made[0].is_pending, f"seed {seed} built the logits"


def test_linear_cross_entropy():
    over_seeds(100, compare_loss)


def test_second_derivatives():
    if DEVICE == "npu":
        pytest.skip("the operators have none")
    for seed in range(25):
        for comparison in (compare_norm, compare_rotary, compare_swiglu, compare_grouped, compare_loss):
            torch.manual_seed(seed)
            comparison(seed, [torch.float64], twice=True)


@pytest.mark.needs("torch>=2.9")  # before, grouped queries go to SDPA itself
def test_second_derivatives_of_attention():
    if DEVICE == "npu":
        pytest.skip("the operator has none")
    for seed in range(150):
        inputs, _ = random_request(seed, [torch.float64])
        if inputs[4] is not None and inputs[3] is None and inputs[0].size(2) > 1:  # SDPA itself has none
            compare_attention(seed, [torch.float64], twice=True)


def test_a_call_outside_an_operators_contract_is_counted():
    outcomes.forget()
    query, key, value = leaves(torch.float32, (1, 2, 3, 8), (1, 2, 3, 8), (1, 2, 3, 12))
    for _ in range(2):
        attend(query, key, value, AttentionOptions(0.3))
    expected = [{"operator": "npu_fusion_attention", "reason": "values wider than queries", "calls": 2}]
    assert outcomes.fallbacks() == (expected if DEVICE == "npu" else [])
