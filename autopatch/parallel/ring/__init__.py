"""Ring attention, alone or around Ulysses.

A ring has ``size`` places, each a run of consecutive ranks. One all-to-all gives each place some of the tokens, and
each of its ranks some of their heads. Each rank then attends to its own keys and to those of the same heads at the
other places, and a second all-to-all brings the output back. ``plan`` says who holds, computes and sends what, and
``passing`` does it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.attention import AttentionOptions, Packing, padding
from autopatch.parallel import spans
from autopatch.parallel.ring import plan
from autopatch.parallel.ring.passing import Ring
from autopatch.parallel.split import Split
from autopatch.parallel.ulysses import Exchange, Heads


def default_size(ranks: int, num_heads: int) -> int:
    """Returns the smallest ring in which every rank has equally many query heads.

    Too few KV heads are no reason for a ring: to send one to several ranks takes fewer bytes than to pass it round.
    """
    return ranks // math.gcd(ranks, num_heads)


def why_not_over(group: dist.ProcessGroup, device: torch.device) -> str:
    """Says why the group cannot carry a ring of tensors on this device, or returns ""."""
    is_by_gloo = f"{device.type}:gloo" in dist.get_backend_config(group)
    return "gloo sends only a CPU's tensors from one rank to another" if is_by_gloo and device.type != "cpu" else ""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    *,
    group: dist.ProcessGroup,
    positions: Sequence[Sequence[range]],
    size: int,
    packing: Packing | None = None,
    may_keep_result: bool = True,
) -> Tensor:
    """Returns self-attention's output for this rank's tokens. Tensors are [local seq, batch, heads, head_dim].

    ``positions`` has the positions that each rank holds. ``options`` and ``packing``, which counts [batch * seq]
    tokens, are those of the whole sequence and all heads. A query that sees no key gives zeros. ``may_keep_result``
    promises that the caller does not change the result in place, so that backward needs no other copy of it.
    """
    held, rank = tuple(map(spans.joined, positions)), group.rank()
    split = Split(group, tuple(map(spans.count, held)))
    if size < 2 or group.size() % size:
        raise ValueError(f"{group.size()} ranks cannot form a ring of {size}")
    if reason := why_not_over(group, query.device):
        raise ValueError(f"{reason}, so it cannot carry a ring. Give --set cp_ring=1")
    if len(held) != group.size() or not len(query) == len(key) == split.sizes[rank]:
        raise ValueError(f"there are {len(query)} queries and {len(key)} keys, where the ranks hold {split.sizes}")
    query, key, value = devices.autocast_inputs(query, key, value)
    whole = [shaped_as_whole(part.movedim(0, 2), split.total) for part in (query, key, value)]
    options.check(*whole)
    options, visibility = _visibility(whole[0], whole[1], options, packing)

    tokens, width = plan.places(held, size, visibility), group.size() // size
    exchange = Exchange(split, query.size(2), key.size(2), positions=held, places=tokens)
    place, ranks = rank // width, dist.get_process_group_ranks(group)[rank % width :: width]
    steps = plan.steps(tokens, place, visibility)
    ring = Ring(group, ranks[place:] + ranks[:place], steps, exchange.heads.runs(), split.total)
    with torch.autocast(query.device.type, enabled=False):
        query, key, value = exchange.spread(query, key, value)
        output = ring.attend(query, key, value, _of_heads(options, exchange.heads))
        result = exchange.to_tokens(output, is_saved=may_keep_result)
    return result.clone() if result is output and not may_keep_result else result


def shaped_as_whole(shard: Tensor, total: int) -> Tensor:
    """Returns a stand-in for [batch, heads, total, head_dim], for code that reads only shapes, dtypes and devices."""
    return shard.new_empty(()).expand(*shard.shape[:2], total, shard.size(3))


def _visibility(
    query: Tensor, key: Tensor, options: AttentionOptions, packing: Packing | None
) -> tuple[AttentionOptions, plan.Visibility]:
    """Returns what the plan can know of who sees whom, and the options without a mask that says no more than that."""
    batch, total = len(query), query.size(2)
    if min(options.left or 0, options.right or 0) < 0:
        raise ValueError(f"the attention window ({options.left}, {options.right}) has a negative side")
    options, everything = options.with_causal_mask_as_window(total, total), range(total)
    segments = [plan.Segment(range(batch), everything, everything)]
    if packing is not None:
        packing.split_sizes(batch * total)  # raises if they overlap or do not fit
        segments = [_packed(start, length, total) for start, length in zip(*packing, strict=True) if length]
    elif (real_keys := padding.real_keys(query, key, options)) is not None:
        segments = [plan.Segment(range(row, row + 1), everything, everything[x]) for row, x in enumerate(real_keys)]
        options = replace(options, attn_mask=None)
    left, right = (total if side is None else side for side in (options.left, options.right))
    return options, plan.Visibility(tuple(segments), left, right)


def _packed(start: int, length: int, total: int) -> plan.Segment:
    row, first = divmod(start, total)
    if first + length > total:
        raise ValueError(f"a packed sequence of {length} tokens runs on from row {row} of the batch into the next")
    return plan.Segment(range(row, row + 1), range(first, first + length), range(first, first + length))


def _of_heads(options: AttentionOptions, heads: Heads) -> AttentionOptions:
    def cut(tensor: Tensor | None, dim: int) -> Tensor | None:
        return tensor if tensor is None or tensor.size(dim) == 1 else heads.of_queries(tensor, dim)

    return replace(
        options,
        attn_mask=cut(options.attn_mask, 1),
        bias=cut(options.bias, 1),
        alibi_slopes=cut(options.alibi_slopes, 1),
        sinks=cut(options.sinks, 0),
    )
