"""Attention as flash-attn documents it, in float64, on [batch, seq, heads, head_dim]."""

import random

import torch

from formulas import DEVICE


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def scores(q, k, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, bias=None):
    """[batch, heads, q_len, kv_len], with -inf for the keys that a query does not see."""
    keys = k.repeat_interleave(q.size(2) // k.size(2), 2)
    result = torch.einsum("bqhd,bkhd->bhqk", q, keys) * (softmax_scale or q.size(-1) ** -0.5)
    if softcap:
        result = softcap * torch.tanh(result / softcap)
    ahead = torch.arange(k.size(1)) - (torch.arange(q.size(1))[:, None] + k.size(1) - q.size(1))
    if alibi_slopes is not None:
        result = result - alibi_slopes.cpu().double()[..., None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    return (result if bias is None else result + bias).masked_fill(hidden, -torch.inf)


def weighted(scores, v):
    is_blank = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_blank, 0).softmax(-1).masked_fill(is_blank, 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(scores.size(1) // v.size(2), 2))


def attention(q, k, v, **options):
    return weighted(scores(q, k, **options), v)


def packed(q, k, v, q_lengths, k_lengths, alibi_slopes=None, **options):
    outputs = []
    for index, parts in enumerate(zip(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), strict=True)):
        slopes = alibi_slopes if alibi_slopes is None or alibi_slopes.dim() == 1 else alibi_slopes[index]
        outputs.append(attention(*(part[None] for part in parts), alibi_slopes=slopes, **options)[0])
    return torch.cat(outputs)


def rotated(x, cos, sin, interleaved, positions):
    """Multiplies each pair of channels, as a complex number, by its angle's. ``positions`` is [batch, seq]."""
    half = cos.size(1)
    real, imaginary = torch.arange(half), torch.arange(half) + half
    if interleaved:
        real, imaginary = 2 * real, 2 * real + 1
    turn = torch.complex(cos.cpu().double(), sin.cpu().double())[positions][:, :, None]
    product = torch.complex(x[..., real], x[..., imaginary]) * turn
    result = x.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result
