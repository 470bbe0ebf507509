"""Finds the interval of keys that each query of an attention mask sees, without building the mask.

A "request" is the keyword arguments of one of transformers' mask builders.
"""

from __future__ import annotations

import inspect
from typing import Any, cast

import torch
from torch import Tensor

from autopatch.patches.transformers.versions import mask_requests

NO_SKIPS = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_SCANNED_AT_ONCE = 2**22
# Each of these mask functions of transformers shows a query one interval of keys, and so does any ``and`` of them.
_INTERVAL_FUNCTIONS = {
    "causal_mask_function", "bidirectional_mask_function", "sliding_window_overlay", "chunked_overlay",
    "sliding_window_bidirectional_overlay", "packed_sequence_mask_function", "and_masks",
}  # fmt: skip


def of_mask(request: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Returns each query's first key and the one after its last, each [batch, seq] on the host, with one host sync.

    Returns None if some query sees no key, or not all keys between those two.
    """
    is_long = request["batch_size"] * request["kv_length"] ** 2 > _SCANNED_AT_ONCE
    parts = _parts(request["mask_function"]) if is_long else None
    first, stop, count = (_scanned(request) if parts is None else _bisected(request, parts)).cpu()
    return (first, stop) if count.equal(stop - first) else None


def _scanned(request: dict[str, Any]) -> Tensor:
    """Returns each query's first key, stop and number of keys, [3, batch, seq], for any mask function.

    It builds the mask a few rows at a time.
    """
    from transformers import masking_utils

    batch, seq_len = request["batch_size"], request["kv_length"]
    whole = {**request, "attention_mask": None, **NO_SKIPS}
    # Allocated first: small results between the large temporaries would fragment the allocator's memory.
    bounds = torch.empty(3, batch, seq_len, dtype=torch.int64, device=mask_requests.device(request))
    step = max(1, _SCANNED_AT_ONCE // (batch * seq_len))
    for start in range(0, seq_len, step):
        visible = masking_utils.sdpa_mask(**mask_requests.for_queries(whole, start, min(step, seq_len - start)))
        visible = (visible[:1] if visible.stride(0) == 0 else visible)[:, 0].to(torch.uint8)
        ends = [visible.argmax(-1), seq_len - visible.flip(-1).argmax(-1), visible.sum(-1)]
        bounds[:, :, start : start + step] = torch.stack(ends)
    return bounds


def _parts(function: Any) -> list[dict[str, Any]] | None:
    """Returns the closure variables of a mask function and of those nested in it, or None if any is not a known one."""
    from transformers import masking_utils

    is_stock = getattr(function, "__globals__", None) is vars(masking_utils)
    if not is_stock or function.__qualname__.partition(".")[0] not in _INTERVAL_FUNCTIONS:
        return None
    parts = [dict(inspect.getclosurevars(function).nonlocals)]
    for inner in map(_parts, parts[0].get("mask_functions", ())):
        if inner is None:
            return None
        parts += inner
    return parts


def _bisected(request: dict[str, Any], parts: list[dict[str, Any]]) -> Tensor:
    """Returns each query's first key, stop and number of keys, [3, batch, seq], by a binary search on each side."""
    batch, seq_len, device = request["batch_size"], request["kv_length"], mask_requests.device(request)
    rows, positions = (
        torch.arange(batch, device=device)[:, None],
        torch.arange(seq_len, device=device).expand(batch, -1),
    )

    def sees(keys: Tensor) -> Tensor:
        visible = request["mask_function"](rows, torch.zeros_like(rows), positions, keys.clamp(0, seq_len - 1))
        return cast(Tensor, visible & (keys >= 0) & (keys < seq_len))

    first = last = positions
    for bit in reversed(range(seq_len.bit_length())):
        first = torch.where(sees(first - 2**bit), first - 2**bit, first)
        last = torch.where(sees(last + 2**bit), last + 2**bit, last)
    is_interval = sees(positions)
    for sequences in (part["packed_sequence_mask"] for part in parts if "packed_sequence_mask" in part):
        is_interval = is_interval & (sequences.diff() >= 0).all()  # or one sequence could lie in two places
    return torch.stack([first, last + 1, (last + 1 - first) * is_interval])
