"""Works out, from strides alone, whether a view of a whole sequence keeps its tokens apart, and a shard's part of it.

In memory, a dense tensor is [blocks, tokens, elements of a token], whatever its shape. A shard differs only in the
number of tokens. So a view keeps the tokens apart if one dimension steps through all of them, and each of the others
steps either through blocks or within one token.
"""

from __future__ import annotations

import torch
from torch import Tensor

from autopatch.parallel.split import Split


def dense(shard: Tensor, split: Split, dim: int) -> tuple[Tensor, Tensor]:
    """Returns the shard without gaps, and a meta tensor for the whole sequence, whose dimensions lie in that order."""
    order = sorted(range(shard.dim()), key=shard.stride, reverse=True)
    # The strides of a shard with one token do not show its order, and all ranks must choose the same.
    if shard.is_contiguous() or min(split.sizes) < 2 or not shard.permute(order).is_contiguous():
        shard, order = shard.contiguous(), sorted(order)
    shape = (*shard.shape[:dim], split.total, *shard.shape[dim + 1 :])
    strides, step = [0] * len(shape), 1
    for each in reversed(order):
        strides[each], step = step, step * max(1, shape[each])
    return shard, torch.empty_strided(shape, strides, dtype=shard.dtype, device="meta")


def token_dim(view: Tensor, tokens: int, token_stride: int) -> int | None:
    """Returns the sequence dimension of a view of a dense tensor, or None if it merges, drops or splits tokens."""
    block, steps = tokens * token_stride, list(zip(view.shape, view.stride(), strict=True))
    if (tokens, token_stride) not in steps:
        return None
    dim = steps.index((tokens, token_stride))
    reach = sum((size - 1) * stride for each, (size, stride) in enumerate(steps) if each != dim and stride % block)
    return dim if view.storage_offset() % block + reach < token_stride else None


def part_of(view: Tensor, dim: int, shard: Tensor, split: Split) -> Tensor:
    """Returns the view of a dense shard that matches ``view`` of the whole, whose sequence dimension is ``dim``."""
    block, own_block = view.stride(dim) * split.total, view.stride(dim) * len(split.own)

    def shrunk(distance: int) -> int:
        return distance // block * own_block + distance % block

    shape = (*view.shape[:dim], len(split.own), *view.shape[dim + 1 :])
    offset = shard.storage_offset() + shrunk(int(view.storage_offset()))
    return shard.as_strided(shape, [shrunk(stride) for stride in view.stride()], offset)
