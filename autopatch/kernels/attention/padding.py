"""Padded sequences one by one, without their padding keys, for an operator that would need a square mask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels.attention.options import NOT_CAUSAL, AttentionOptions

SHORTEST = 2049  # up to here the mask is small, and one call is faster than several


def real_keys(query: Tensor, key: Tensor, options: AttentionOptions) -> list[slice] | None:
    """For each sequence, if the mask hides only keys at its two ends."""
    attn_mask, tokens = options.attn_mask, key.size(2)
    if attn_mask is None or attn_mask.shape[1:] != (1, 1, tokens) or options.bias is not None:
        return None
    if query.size(2) != tokens or tokens < SHORTEST:
        return None
    return options.once("real keys", lambda: _runs(~attn_mask[:, 0, 0].expand(len(query), -1).cpu()))


def _runs(shown: Tensor) -> list[slice] | None:
    runs = zip(shown.int().argmax(1).tolist(), shown.sum(1).tolist(), strict=True)
    slices = [slice(start, start + count) for start, count in runs]
    has_gap = not all(row[run].all() and row.any() for row, run in zip(shown, slices, strict=True))
    return None if has_gap else slices


def attend(
    kernel: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    real: list[slice],
) -> Tensor:
    tokens, options, outputs = key.size(2), replace(options, attn_mask=None, shared=None), []
    for own_query, own_key, own_value, run in zip(query.split(1), key.split(1), value.split(1), real, strict=True):
        # Padding has queries too, and those within reach of a real key get what the mask would give them.
        first = 0 if options.right is None else max(0, run.start - options.right)
        stop = tokens if options.left is None else min(tokens, run.stop + options.left)
        pieces = []
        for rows in (slice(first, run.start), run, slice(run.stop, stop)):
            if rows.start == rows.stop:
                continue
            seen = options.keys_seen(rows, tokens, tokens)
            columns = slice(max(seen.start, run.start), min(seen.stop, run.stop))
            part = options.within(rows, columns, tokens, tokens)
            if rows is not run:
                attn_mask = part.mask(rows.stop - rows.start, columns.stop - columns.start, query.device)
                part = replace(part, left=None, right=None, attn_mask=attn_mask, shared=dict(NOT_CAUSAL))
            pieces.append(kernel(own_query[:, :, rows], own_key[:, :, columns], own_value[:, :, columns], part))
        outputs.append(F.pad(torch.cat(pieces, 2), (0, 0, first, tokens - stop)))
    return torch.cat(outputs)
