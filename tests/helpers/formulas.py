"""Compares a kernel, on the device that AUTOPATCH_DEVICE names, with a formula in float64."""

import os

import torch

DEVICE = os.environ.get("AUTOPATCH_DEVICE", "cpu")
TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 0.04, torch.float16: 0.006, torch.float64: 1e-10}


def leaves(dtype, *shapes):
    return [
        None if shape is None else strided(torch.randn(shape).to(DEVICE, dtype)).requires_grad_() for shape in shapes
    ]


def strided(tensor):
    """The same values: contiguous, with two dimensions swapped in memory, or as every second of twice as many."""
    kind, one, other = torch.randint(4, ()).item(), *torch.randint(tensor.dim(), (2,)).tolist()
    if kind == 0:
        return tensor.transpose(one, other).contiguous().transpose(one, other)
    return torch.stack([tensor, tensor], one + 1).select(one + 1, 1) if kind == 1 else tensor


def compare(kernel, plain, inputs, label, *, dtype=None, twice=False):
    """Outputs and gradients, each relative to its own largest value. ``twice`` compares second derivatives."""
    precise = [None if part is None else part.detach().cpu().double().requires_grad_() for part in inputs]
    found, expected = kernel(*inputs), plain(*precise)
    assert found.dtype == (dtype or inputs[0].dtype) and found.shape == expected.shape, label
    pairs = [(found, expected)]
    if torch.is_grad_enabled():
        upstream, sides = torch.randn(found.shape).to(found.dtype), []
        for output, parts in ((found, inputs), (expected, precise)):
            parts = [part for part in parts if part is not None]
            gradients = torch.autograd.grad(output, parts, upstream.to(output), create_graph=twice)
            if twice:
                gradients = torch.autograd.grad(sum(part.square().sum() for part in gradients), parts)
            sides.append(gradients)
        pairs += zip(*sides, strict=True)
    for index, (one, other) in enumerate(pairs):
        if other.numel():
            largest = other.abs().max().item()
            # A small value may be what is left of larger terms, and has their rounding. Zeros must fail all the same.
            size = max(largest, min(1, 5 * largest)) if largest > 1e-9 else 1
            error = (one.cpu() - other).abs().max().item() / size
            assert error < TOLERANCE[inputs[0].dtype], f"{label}, tensor {index}:\n{one}\n{other}"


def attention(query, key, value, options, *, with_lse=False):
    """What ``AttentionOptions`` mean, without dropout."""
    key, value = (part.repeat_interleave(query.size(1) // key.size(1), 1) for part in (key, value))
    scores = query @ key.mT * options.scale
    queries, keys = scores.shape[-2:]
    distance = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    scores = (scores / options.softcap).tanh() * options.softcap if options.softcap else scores
    scores = scores - (0 if options.alibi_slopes is None else options.alibi_slopes[..., None, None] * distance.abs())
    scores = scores + (0 if options.bias is None else options.bias)
    shown = torch.ones_like(scores, dtype=torch.bool) if options.attn_mask is None else ~options.attn_mask
    shown = shown & (distance >= -(10**6 if options.left is None else options.left))
    shown = shown & (distance <= (10**6 if options.right is None else options.right))
    weights = scores.exp() * shown
    total = weights.sum(-1, keepdim=True) + (0 if options.sinks is None else options.sinks.exp()[:, None, None])
    output = weights / total.masked_fill(total == 0, 1) @ value
    return (output, total[..., 0].log()) if with_lse else output
