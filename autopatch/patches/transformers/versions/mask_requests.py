"""Reads a "request", the keyword arguments of one of transformers' mask builders, on any release.

Before transformers 5.4 they give the queries as a tensor, ``cache_position``, and not as a length and an offset.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

Request = dict[str, Any]


def _positions(request: Request) -> Any:
    return None if "q_length" in request else request.get("cache_position")


def query_count(request: Request) -> Any:
    positions = _positions(request)
    return len(positions) if isinstance(positions, Tensor) else request.get("q_length")


def device(request: Request) -> Any:
    positions = _positions(request)
    return positions.device if isinstance(positions, Tensor) else request.get("device", "cpu")


def starts_at_zero(request: Request) -> bool:
    """Says whether the positions of the queries and of the keys both run 0, 1, 2 and so on."""
    offsets = [request.get(name, 0) for name in ("q_offset", "kv_offset")]
    if any(type(offset) is not int or offset for offset in offsets):
        return False
    positions = _positions(request)
    if positions is None:
        return True
    return bool(positions.equal(torch.arange(len(positions), dtype=positions.dtype, device=positions.device)))


def for_queries(request: Request, start: int, count: int) -> Request:
    """Returns the request for ``count`` rows from row ``start``, of a mask whose queries start at zero."""
    positions = _positions(request)
    if positions is None:
        return {**request, "q_offset": start, "q_length": count}
    return {**request, "cache_position": positions[start : start + count]}
