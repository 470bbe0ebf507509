"""Attention over a padded batch, one sequence at a time and without its padding keys.

The NPU's operator would otherwise need the padding mask expanded to [q_len, kv_len].
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels.attention.options import NOT_CAUSAL, AttentionOptions

SHORTEST = 2049  # below this sequence length the mask is small, and one call is faster than several


def real_keys(query: Tensor, key: Tensor, options: AttentionOptions) -> list[slice] | None:
    """Returns each sequence's range of non-padding keys, or None if the batch should run as a whole.

    It gives ranges only for long self-attention with no bias, whose [batch, 1, 1, seq] mask hides keys at the two ends
    alone.
    """
    attn_mask, seq_len = options.attn_mask, key.size(2)
    if attn_mask is None or attn_mask.shape[1:] != (1, 1, seq_len) or options.bias is not None:
        return None
    if query.size(2) != seq_len or seq_len < SHORTEST or options.changes_scores:
        return None
    return options.once("real keys", lambda: _visible_ranges(~attn_mask[:, 0, 0].expand(len(query), -1).cpu()))


def _visible_ranges(visible: Tensor) -> list[slice] | None:
    """Returns the range of True in each row of [batch, seq], or None if a row has a gap or no True."""
    spans = zip(visible.int().argmax(1).tolist(), visible.sum(1).tolist(), strict=True)
    slices = [slice(start, start + count) for start, count in spans]
    has_gap = not all(row[span].all() and row.any() for row, span in zip(visible, slices, strict=True))
    return None if has_gap else slices


def attend(
    kernel: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    key_ranges: list[slice],
) -> Tensor:
    """Calls ``kernel`` on each sequence of [batch, heads, seq, head_dim] tensors, with its ``key_ranges`` keys only."""
    seq_len, options, outputs = key.size(2), replace(options, attn_mask=None, shared=None), []
    for one_query, one_key, one_value, span in zip(
        query.split(1), key.split(1), value.split(1), key_ranges, strict=True
    ):
        # Padding queries whose window reaches a real key must still get what the mask would give them.
        first = 0 if options.right is None else max(0, span.start - options.right)
        stop = seq_len if options.left is None else min(seq_len, span.stop + options.left)
        pieces = []
        for rows in (slice(first, span.start), span, slice(span.stop, stop)):
            if rows.start == rows.stop:
                continue
            in_window = options.visible_keys(rows, seq_len, seq_len)
            columns = slice(max(in_window.start, span.start), min(in_window.stop, span.stop))
            part = options.within(rows, columns, seq_len, seq_len)
            if rows is not span:
                attn_mask = part.mask(rows.stop - rows.start, columns.stop - columns.start, query.device)
                part = replace(part, left=None, right=None, attn_mask=attn_mask, shared=dict(NOT_CAUSAL))
            pieces.append(kernel(one_query[:, :, rows], one_key[:, :, columns], one_value[:, :, columns], part))
        outputs.append(F.pad(torch.cat(pieces, 2), (0, 0, first, seq_len - stop)))
    return torch.cat(outputs)
