"""The kernels beside plain float64 formulas, on seeded random requests.

With the argument "npu", CPU tensors take the NPU path into the stand-in's operators.
"""

import random
import sys
from dataclasses import replace

import pytest
import torch

import checks
from autopatch.kernels import devices
from autopatch.kernels.attention import Options, Packing, attend, attend_packed
from autopatch.kernels.grouped import grouped_matmul
from autopatch.kernels.norm import rms_norm

NPU = sys.argv[1:] == ["npu"]
if NPU:
    import npu_operators

    sys.modules["torch_npu"] = npu_operators
    devices.is_npu = lambda _tensor: True
TOLERANCE = {torch.float64: 1e-10, torch.float32: 5e-5, torch.bfloat16: 0.04}


def formula(query, key, value, options):
    key, value = (part.repeat_interleave(query.size(1) // key.size(1), 1) for part in (key, value))
    scores = query @ key.mT * options.scale + (0 if options.bias is None else options.bias)
    queries, keys = scores.shape[-2:]
    distance = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    shown = torch.ones_like(scores, dtype=torch.bool) if options.hidden is None else ~options.hidden
    shown = shown & (distance >= -(10**6 if options.left is None else options.left))
    shown = shown & (distance <= (10**6 if options.right is None else options.right))
    weights = scores.exp() * shown
    total = weights.sum(-1, keepdim=True) + (0 if options.sinks is None else options.sinks.exp()[:, None, None])
    return weights / total.masked_fill(total == 0, 1) @ value


def leaves(dtype, *shapes):
    return [None if shape is None else torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def compare(kernel, plain, inputs, label):
    """Outputs and gradients, each relative to its own largest value."""
    precise = [None if part is None else part.detach().double().requires_grad_() for part in inputs]
    found, expected = kernel(*inputs), plain(*precise)
    assert found.dtype == inputs[0].dtype and found.shape == expected.shape, label
    pairs = [(found, expected)]
    if torch.is_grad_enabled():
        upstream = torch.randn_like(found)
        found.backward(upstream)
        expected.backward(upstream.double())
        pairs += [(part.grad, exact.grad) for part, exact in zip(inputs, precise, strict=True) if part is not None]
    for index, (one, other) in enumerate(pairs):
        if other.numel():
            error = (one - other).abs().max() / other.abs().max().clamp(min=1)
            assert error < TOLERANCE[found.dtype], f"{label}, tensor {index}: {error}"


def random_request(seed, dtypes):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    batch, groups, queries = pick.choice([1, 2]), pick.choice([1, 2]), pick.choice([1, 1, 2, 17, 128, 129, 270])
    heads, keys = groups * pick.choice([1, 3]), max(1, queries + pick.choice([0, 0, 0, 1, 150, -1, -140]))
    width, value_width = pick.choice([(16, 16), (16, 16), (6, 6), (12, 8), (8, 12)])
    future = torch.ones(1, 1, queries, keys, dtype=torch.bool).triu(keys - queries + 1)
    padding = torch.arange(keys) < torch.randint(keys + 1, (batch, 1, 1, 1))
    masks = [
        future,
        future | padding,
        padding,
        torch.rand(1, heads, queries, keys) < 0.5,
        torch.rand(1, 1, queries, 1) < 0.5,
    ]
    options = Options(
        scale=pick.choice([0.1, 0.3]),
        left=pick.choice([None, None, None, 0, 5, 140]),
        right=pick.choice([None, 0, 0, 0, 3]),
        hidden=pick.choice(masks) if pick.random() < 0.5 else None,
    )
    shapes = [(batch, heads, queries, width), (batch, groups, keys, width), (batch, groups, keys, value_width)]
    shapes.append(pick.choice([(1, heads, queries, keys), (batch, 1, 1, keys)]) if pick.random() < 0.2 else None)
    shapes.append((heads,) if pick.random() < 0.2 else None)
    return leaves(pick.choice(dtypes), *shapes), options


def compare_attention(seed, dtypes, **keywords):
    inputs, options = random_request(seed, dtypes)

    def run(function, **keywords):
        return lambda *parts: function(*parts[:3], replace(options, bias=parts[3], sinks=parts[4]), **keywords)

    compare(run(attend, **keywords), run(formula), inputs, f"seed {seed}")


def reached(operator, action):
    before = npu_operators.calls[operator] if NPU else 0
    action()
    return npu_operators.calls[operator] - before if NPU else None


def check_training_attention():
    count = reached("fusion_attention BNSD", lambda: [compare_attention(seed, list(TOLERANCE)) for seed in range(500)])
    assert not NPU or count > 100


def check_inference_attention():
    with torch.no_grad():
        dtypes = [torch.bfloat16, torch.bfloat16, torch.float32]
        count = reached("infer_attention", lambda: [compare_attention(n, dtypes, inference=True) for n in range(300)])
    assert not NPU or count > 40


def check_the_inference_operator_is_never_used_for_gradients():
    assert not reached(
        "infer_attention", lambda: [compare_attention(n, [torch.bfloat16], inference=True) for n in range(40)]
    )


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
    options = Options(0.3, left=pick.choice([None, 4]), right=pick.choice([None, 0, 0]))

    def plain(query, key, value):
        output = torch.zeros(queries, 4, 8, dtype=torch.float64)
        for start, length, key_start, key_length in zip(*packings[0], *packings[1], strict=True):
            rows, columns = slice(start, start + length), slice(key_start, key_start + key_length)
            parts = (part.transpose(0, 1)[None] for part in (query[rows], key[columns], value[columns]))
            output[rows] = formula(*parts, options)[0].transpose(0, 1)
        return output

    inputs = leaves(torch.float32, (queries, 4, 12), (keys, 2, 12), (keys, 2, 8))
    compare(lambda *parts: attend_packed(*parts, *packings, options), plain, inputs, f"seed {seed}")


def check_packed_attention():
    count = reached("fusion_attention TND", lambda: [compare_packed(seed) for seed in range(80)])
    assert not NPU or count > 20


def check_dropout_keeps_the_mean_and_backward_repeats_it():
    # With the identity as values the output is the weights, dropped ones included.
    query, key = leaves(torch.float32, (1, 2, 300, 300), (1, 1, 300, 300))
    value = torch.eye(300)[None, None].requires_grad_()
    options = Options(0.05, right=0, dropout=0.25)
    weights = attend(query, key, value, options)
    undropped = formula(query, key, value, options)
    kept = weights != 0
    assert (kept.sum() / (undropped != 0).sum()).item() == pytest.approx(0.75, abs=0.01)

    upstream, state = torch.randn_like(weights), torch.get_rng_state()
    found = torch.autograd.grad(weights, [query, key, value], upstream)
    assert torch.equal(state, torch.get_rng_state())
    expected = (formula(query, key, value.detach(), options) * kept / 0.75) @ value
    torch.testing.assert_close(weights, expected)
    torch.testing.assert_close(
        found, torch.autograd.grad(expected, [query, key, value], upstream), rtol=1e-4, atol=1e-4
    )


def check_no_tensor_is_as_large_as_the_scores_or_as_repeated_keys():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            for part in result if isinstance(result, tuple) else [result]:
                if isinstance(part, torch.Tensor):
                    self.elements = max(self.elements, part.untyped_storage().nbytes() // part.element_size())
            return result

    padding = torch.zeros(1, 1, 1, 1024, dtype=torch.bool)
    requests = [{}, {"dropout": 0.1}, {"left": 100}, {"hidden": padding}, {"sinks": torch.zeros(4)}]
    for request in requests[4 if NPU else 0 :]:  # the stand-in's own operators do build the scores
        for queries, limit in [(1024, 1024 * 1024), (1, 4 * 1024 * 16)]:
            inputs = leaves(torch.float32, (1, 4, queries, 16), (1, 1, 1024, 16), (1, 1, 1024, 16))
            with Largest() as largest:
                attend(*inputs, Options(0.2, right=0, **request)).sum().backward()
            assert largest.elements < limit, (request, queries)


def check_rms_norm():
    def plain(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * weight

    def every_shape():
        for dtype in TOLERANCE:
            for shape in [(7,), (0, 7), (5, 1), (3, 2, 64), (2, 3, 4, 5)]:
                compare(lambda x, weight: rms_norm(x, weight, 1e-3), plain, leaves(dtype, shape, shape[-1:]), shape)

    count = reached("rms_norm", every_shape)
    assert not NPU or count == 6


def check_grouped_product():
    counts = [3, 0, 1, 5]
    owner = torch.repeat_interleave(torch.tensor(counts))
    compare(
        lambda tokens, matrices: grouped_matmul(tokens, matrices.unbind(), counts),
        lambda tokens, matrices: torch.einsum("tk,tkn->tn", tokens, matrices[owner]),
        leaves(torch.float32, (9, 6), (4, 6, 5)),
        "grouped",
    )


if __name__ == "__main__":
    checks.run(globals())
