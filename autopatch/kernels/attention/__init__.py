"""Memory-efficient attention, which never holds the full score matrix and never repeats key/value heads for GQA.

This module picks a backend for each call: ``npu``, ``cpu``, ``sdpa`` or, if none fits, ``blocks``. With all of them, a
query whose keys are all masked gives zeros. ``partial`` runs the same backends on one block of the keys, for a ring.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.attention import blocks, cpu, npu, padding, sdpa
from autopatch.kernels.attention.blocks import log_sum_exp
from autopatch.kernels.attention.options import AttentionOptions

__all__ = ["AttentionOptions", "Packing", "attend", "attend_packed", "log_sum_exp", "packed_log_sum_exp"]


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, *, inference: bool = False) -> Tensor:
    """Computes attention, and returns [batch, num_heads, q_len, v_head_dim].

    ``query`` is [batch, num_heads, q_len, head_dim]; ``key`` and ``value`` are [batch, num_kv_heads, kv_len, head_dim],
    where the value's head size may differ. ``inference`` allows the NPU's forward-only operator, if no input needs a
    gradient.
    """
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = devices.autocast_inputs(query, key, value)
        with torch.autocast(query.device.type, enabled=False):
            return attend(query, key, value, options, inference=inference)
    options.check(query, key, value)
    if min(options.left or 0, options.right or 0) < 0:
        raise ValueError(f"the attention window ({options.left}, {options.right}) has a negative side")
    if not (query.numel() and key.numel()):
        return blocks.by_formula(query, key, value, options)

    q_len, kv_len = query.size(2), key.size(2)
    rows = slice(0, q_len)
    options = options.with_causal_mask_as_window(q_len, kv_len)
    visible = options.visible_keys(rows, q_len, kv_len)
    options = options.within(rows, visible, q_len, kv_len)
    if visible.start:
        key, value, kv_len = key[:, :, visible], value[:, :, visible], visible.stop - visible.start

    output = None
    if devices.is_npu(query):
        if (key_ranges := padding.real_keys(query, key, options)) is not None:
            kernel = functools.partial(attend, inference=inference)
            return padding.attend(kernel, query, key, value, options, key_ranges)
        needs_gradients = torch.is_grad_enabled() and any(part.requires_grad for part in (query, key, value))
        if inference and not needs_gradients:
            output = npu.infer(query, key, value, options)
        if output is None:
            output = npu.attend(query, key, value, options)
    elif cpu.should_handle(query, key, options):
        output = cpu.attend(query, key, value, options)
    elif not (blocks.is_one_block(query) or sdpa.needs_square_mask(options, q_len, kv_len)):
        # A single block is left to ``blocks``, which tries SDPA itself.
        output = sdpa.attend(query, key, value, options)
    return blocks.attend(query, key, value, options) if output is None else output


class Packing(NamedTuple):
    """Says where each sequence lies along a packed token dimension. Tokens outside all sequences are padding."""

    starts: Sequence[int]
    lengths: Sequence[int]

    @classmethod
    def from_edges(cls, edges: Sequence[int]) -> Packing:
        """Takes the running sum of the lengths, which flash-attn calls cu_seqlens."""
        return cls(edges[:-1], [stop - start for start, stop in pairwise(edges)])

    def split_sizes(self, tokens: int) -> list[int]:
        """Returns the lengths [padding, sequence, padding, ..., sequence, padding], which sum to ``tokens``."""
        ends = (edge for start, length in zip(*self, strict=True) for edge in (start, start + length))
        sizes = [after - before for before, after in pairwise([0, *ends, tokens])]
        if len(sizes) == 1 or min(sizes) < 0:
            raise ValueError(f"sequences at {self.starts} of lengths {self.lengths} do not fit in {tokens} tokens")
        return sizes


def attend_packed(
    query: Tensor, key: Tensor, value: Tensor, queries: Packing, keys: Packing, options: AttentionOptions
) -> Tensor:
    """Computes variable-length attention on [total_tokens, heads, head_dim] tensors.

    ``queries`` and ``keys`` locate the sequences. Each sequence attends only to itself, and padding gives zeros.
    """
    if options.attn_mask is not None or options.bias is not None:
        raise ValueError("packed sequences take neither a mask nor a bias")
    if len(queries.starts) != len(keys.starts):
        raise ValueError(f"there are {len(queries.starts)} sequences of queries and {len(keys.starts)} of keys")
    query, key, value = devices.autocast_inputs(query, key, value)
    query_sizes, key_sizes = queries.split_sizes(len(query)), keys.split_sizes(len(key))
    if devices.is_npu(query):
        output = npu.attend_packed(query, key, value, query_sizes, key_sizes, options)
        if output is not None:
            return output

    outputs = [query.new_zeros(query_sizes[0], query.size(1), value.size(2))]
    each = zip(_each(query, query_sizes), _each(key, key_sizes), _each(value, key_sizes), strict=True)
    for index, (parts, gap) in enumerate(zip(each, query_sizes[2::2], strict=True)):
        output = attend(*parts, _of_sequence(options, index, queries))[0].transpose(0, 1)
        outputs.append(F.pad(output, (0, 0, 0, 0, 0, gap)) if gap else output)
    return torch.cat(outputs)


def packed_log_sum_exp(
    query: Tensor, key: Tensor, queries: Packing, keys: Packing, options: AttentionOptions
) -> Tensor:
    """Returns ``log_sum_exp`` for the arguments of ``attend_packed``, as [num_heads, total_tokens]."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    result = query.new_full((query.size(1), len(query)), -torch.inf, dtype=dtype)
    each = zip(_each(query, queries.split_sizes(len(query))), _each(key, keys.split_sizes(len(key))), strict=True)
    for index, (start, length, parts) in enumerate(zip(*queries, each, strict=True)):
        result[:, start : start + length] = log_sum_exp(*parts, _of_sequence(options, index, queries))[0]
    return result


def _each(packed: Tensor, sizes: list[int]) -> list[Tensor]:
    """Returns each sequence as [1, heads, length, head_dim]."""
    # Split once: the backward of a slice per sequence would fill a full-size tensor with zeros each time.
    return [part.transpose(0, 1)[None] for part in packed.split(sizes)[1::2]]


def _of_sequence(options: AttentionOptions, index: int, queries: Packing) -> AttentionOptions:
    if options.alibi_slopes is None:
        return options
    return replace(options, alibi_slopes=options.alibi_slopes.expand(len(queries.starts), -1)[index, None])
