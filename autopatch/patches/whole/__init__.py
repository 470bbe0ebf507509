"""Gives a sequence shard the look of the whole tensor, which is all-gathered only if code needs other ranks' tokens.

    x = joined(shard, split, dim)   # has the shape of the whole sequence, and nothing is sent
    with keeping_shards():
        y = (x * scale).float()     # runs on the shard, and so does its backward
    shard_of(y, split, dim)         # nothing is sent
    y.cumsum(dim)                   # gathers y, so every rank must get here

``tensors`` has the tensor classes, ``functions`` says which torch functions treat each token by itself, and ``layout``
finds a shard's part of a view. None of them knows a model.
"""

from autopatch.patches.whole.tensors import (
    Whole,
    WholeGradient,
    differs,
    gathered,
    is_sharded,
    is_stored,
    joined,
    keeping_shards,
    known,
    shard_of,
)

__all__ = [
    "Whole",
    "WholeGradient",
    "differs",
    "gathered",
    "is_sharded",
    "is_stored",
    "joined",
    "keeping_shards",
    "known",
    "shard_of",
]
