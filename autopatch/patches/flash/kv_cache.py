"""Decoding with ``flash_attn_with_kvcache``: it appends new keys and values to a cache, and attends to the cache."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autopatch.kernels.attention import AttentionOptions
from autopatch.patches.flash import attention, rotary


@dataclass(frozen=True)
class Cache:
    keys: Tensor  # [rows, capacity, heads, head_dim], or [pages, page_size, heads, head_dim] with a block table
    values: Tensor
    lengths: int | Tensor | None  # where each sequence ends, with its left padding; None if the cache is full
    rows: Tensor | None  # each sequence's row of the cache
    left_padding: Tensor | None
    block_table: Tensor | None

    @property
    def capacity(self) -> int:
        return self.keys.size(1) * (1 if self.block_table is None else self.block_table.size(1))

    def places(self, sequences: slice, start: int, stop: int) -> tuple[Tensor | slice, Tensor | slice]:
        """Returns the index of some sequences' tokens from ``start`` to ``stop``."""
        if self.block_table is None:
            return sequences if self.rows is None else self.rows[sequences].long(), slice(start, stop)
        tokens, page_size = torch.arange(start, stop, device=self.keys.device), self.keys.size(1)
        return self.block_table[sequences].long()[:, tokens // page_size], tokens % page_size


@dataclass(frozen=True)
class Rotation:
    cos: Tensor
    sin: Tensor
    interleaved: bool
    positions: Tensor | None  # of the first new token, if that is not the cache's length


def rotation_of(
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, positions: Tensor | None = None
) -> Rotation | None:
    if (cos is None) != (sin is None):
        raise ValueError("give both rotary_cos and rotary_sin, or neither")
    return None if cos is None or sin is None else Rotation(cos, sin, interleaved, positions)


@torch.no_grad()
def attend(
    query: Tensor,
    new_key: Tensor | None,
    new_value: Tensor | None,
    cache: Cache,
    rotation: Rotation | None,
    options: AttentionOptions,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and, if asked for, the logsumexp. As in flash-attn, there is no backward pass."""
    if (new_key is None) != (new_value is None) or (new_key is not None and cache.lengths is None):
        raise ValueError("to append to the cache, give all of k, v and cache_seqlens")
    if cache.block_table is not None and cache.rows is not None:
        raise ValueError("a paged cache takes no cache_batch_idx")
    batch = len(query)
    lengths = _for_each(cache.capacity if cache.lengths is None else cache.lengths, batch)
    added = 0 if new_key is None else new_key.size(1)
    if max(lengths, default=0) + added > cache.capacity:
        raise ValueError(f"the cache holds {cache.capacity} tokens, and {max(lengths) + added} are needed")
    if rotation is not None:
        if new_key is None:
            raise ValueError("rotary_cos and rotary_sin apply to new keys, so k and v must be given")
        first = lengths if rotation.positions is None else _for_each(rotation.positions, batch)
        new_key = _rotated(new_key, rotation, first, step=1)
        query = _rotated(query, rotation, first, step=int(options.has_window))

    spans = list(zip(_for_each(0 if cache.left_padding is None else cache.left_padding, batch), lengths, strict=True))
    groups = [slice(0, batch)] if len(set(spans)) == 1 else [slice(index, index + 1) for index in range(batch)]
    outputs, statistics = [], []
    for group in groups:
        start, stop = spans[group.start]
        if new_key is not None and new_value is not None:
            places = cache.places(group, stop, stop + added)
            cache.keys[places], cache.values[places] = new_key[group], new_value[group]
        places, own = cache.places(group, start, stop + added), options
        if options.alibi_slopes is not None:
            own = replace(options, alibi_slopes=options.alibi_slopes.expand(batch, -1)[group])
        keys = cache.keys[places]
        outputs.append(attention.dense(query[group], keys, cache.values[places], own))
        if with_lse:
            statistics.append(attention.dense_lse(query[group], keys, own))
    return torch.cat(outputs), torch.cat(statistics) if with_lse else None


def _for_each(value: int | Tensor, batch: int) -> list[int]:
    return value.expand(batch).tolist() if isinstance(value, Tensor) else [value] * batch


def _rotated(x: Tensor, rotation: Rotation, first: list[int], step: int) -> Tensor:
    """Rotates [batch, seq, heads, head_dim]. With a ``step`` of 0, every token has its sequence's first position."""
    positions = torch.tensor(first, device=x.device)[:, None] + step * torch.arange(x.size(1), device=x.device)
    return rotary.at_positions(x, rotation.cos[positions], rotation.sin[positions], rotation.interleaved)
