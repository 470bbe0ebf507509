"""Finds, for each query of a mask, the run of keys that it sees, without building the mask."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from autopatch.patches.transformers.versions import mask_requests

NO_SKIPS = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_SCANNED_AT_ONCE = 2**22
# Each of these functions of transformers shows a query one run of keys, and so does any ``and`` of them.
_RUNS = {
    "causal_mask_function", "bidirectional_mask_function", "sliding_window_overlay", "chunked_overlay",
    "sliding_window_bidirectional_overlay", "packed_sequence_mask_function", "and_masks",
}  # fmt: skip


def of_mask(request: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The first key of each query and the one after its last, as [batch, tokens] on the host, in one host sync.

    None if some query sees no key, or not all between those two.
    """
    is_long = request["batch_size"] * request["kv_length"] ** 2 > _SCANNED_AT_ONCE
    parts = _parts(request["mask_function"]) if is_long else None
    first, stop, count = (_scanned(request) if parts is None else _bisected(request, parts)).cpu()
    return (first, stop) if count.equal(stop - first) else None


def _scanned(request: dict[str, Any]) -> Tensor:
    """Looks at every entry, a few rows at a time, so it needs to know nothing about the mask's function."""
    from transformers import masking_utils

    batch, tokens = request["batch_size"], request["kv_length"]
    whole = {**request, "attention_mask": None, **NO_SKIPS}
    # Made first: small tensors that stay between the large ones would keep the allocator from using those again.
    runs = torch.empty(3, batch, tokens, dtype=torch.int64, device=mask_requests.device(request))
    step = max(1, _SCANNED_AT_ONCE // (batch * tokens))
    for start in range(0, tokens, step):
        shown = masking_utils.sdpa_mask(**mask_requests.for_queries(whole, start, min(step, tokens - start)))
        shown = (shown[:1] if shown.stride(0) == 0 else shown)[:, 0].to(torch.uint8)
        ends = [shown.argmax(-1), tokens - shown.flip(-1).argmax(-1), shown.sum(-1)]
        runs[:, :, start : start + step] = torch.stack(ends)
    return runs


def _parts(function: Any) -> list[dict[str, Any]] | None:
    """What each function inside this one has closed over, if all of them are known to show runs."""
    from transformers import masking_utils

    is_stock = getattr(function, "__globals__", None) is vars(masking_utils)
    if not is_stock or function.__qualname__.partition(".")[0] not in _RUNS:
        return None
    parts = [dict(inspect.getclosurevars(function).nonlocals)]
    for inner in map(_parts, parts[0].get("mask_functions", ())):
        if inner is None:
            return None
        parts += inner
    return parts


def _bisected(request: dict[str, Any], parts: list[dict[str, Any]]) -> Tensor:
    """Asks the mask's function about log(tokens) keys on each side of every query."""
    batch, tokens, device = request["batch_size"], request["kv_length"], mask_requests.device(request)
    rows, own = torch.arange(batch, device=device)[:, None], torch.arange(tokens, device=device).expand(batch, -1)

    def sees(keys: Tensor) -> Tensor:
        shown = request["mask_function"](rows, torch.zeros_like(rows), own, keys.clamp(0, tokens - 1))
        return shown & (keys >= 0) & (keys < tokens)

    first = last = own
    for bit in reversed(range(tokens.bit_length())):
        first = torch.where(sees(first - 2**bit), first - 2**bit, first)
        last = torch.where(sees(last + 2**bit), last + 2**bit, last)
    is_run = sees(own)
    for sequences in (part["packed_sequence_mask"] for part in parts if "packed_sequence_mask" in part):
        is_run = is_run & (sequences.diff() >= 0).all()  # or one sequence could lie in two places
    return torch.stack([first, last + 1, (last + 1 - first) * is_run])
