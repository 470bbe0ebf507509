"""Small models in plain PyTorch, for the pack kernels-torch, and a check of what the report says about them."""

from collections import Counter
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

import autopatch
from beside_stock import DEVICE, FUSED
from patched import IS_STOCK

VOCABULARY, HIDDEN, BATCH, TOKENS = 4096, 16, 4, 128  # just enough logits for the fused loss


class RMSNorm(nn.Module):
    def __init__(self, size, eps=1e-5):
        super().__init__()
        self.scale, self.eps = nn.Parameter(torch.linspace(0.5, 1.5, size)), eps

    def forward(self, x):
        upcast = x.float()
        return (upcast * torch.rsqrt((upcast * upcast).mean(-1, keepdim=True) + self.eps)).type_as(x) * self.scale


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = RMSNorm(HIDDEN), nn.Linear(HIDDEN, 3 * HIDDEN)

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (2, -1)).transpose(1, 2).chunk(3, -1)
        return x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)


class GPT(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embedding, self.block, self.norm = nn.Embedding(VOCABULARY, HIDDEN), Block(), nn.RMSNorm(HIDDEN)
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=not tied)
        if tied:
            self.embedding.weight = self.head.weight

    def forward(self, ids):
        return self.head(self.norm(self.block(self.embedding(ids))))


def gpt(**options):
    torch.manual_seed(0)
    return GPT(**options).to(DEVICE)


def token_ids(seed=1):
    return torch.randint(VOCABULARY, (BATCH, TOKENS), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def _outcomes(rule):
    counts = Counter()
    for entry in autopatch.status()["layers"]:
        if entry["rule"] == f"kernels-torch.{rule}":
            counts.update({FUSED: entry["fused"], **entry["stock"]})
    return counts


@contextmanager
def reported(rule, *expected):
    """Under autopatch, the block's calls of this rule must end in exactly these ways. A reason may be shortened."""
    before = _outcomes(rule)
    yield
    found = _outcomes(rule) - before
    words = {next((part for part in expected if part and part in reason), reason) for reason in found}
    assert IS_STOCK or words == set(expected), found
