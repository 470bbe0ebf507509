"""Runs transformers' own SDPA mask builder with broadcasting where it would call ``vmap``."""

from __future__ import annotations

import inspect
import types
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context

_EXPANDERS = ("_vmap_for_bhqkv", "_vmap_expansion_sdpa")  # before transformers 5, and since


def without_vmap(original: Function) -> Function:
    stock = inspect.unwrap(original)
    expander = next((name for name in _EXPANDERS if name in stock.__code__.co_names), None)
    if stock is not original or expander is None:
        raise RuntimeError(f"{original.__name__} is not the builder that this rule knows")

    @wraps(original)
    def sdpa_mask(*args: Any, **kwargs: Any) -> Any:
        # Reuse the builder's code with two globals rebound, as its shortcuts and padding differ between versions.
        names = {**stock.__globals__, expander: _broadcast, "TransformGetItemToIndex": nullcontext}
        builder = types.FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
        builder.__kwdefaults__ = stock.__kwdefaults__
        return builder(*args, **kwargs)

    return sdpa_mask


def _broadcast(mask_function: Function, bh_indices: bool = True) -> Function:
    def expanded(*ranges: Any) -> Any:
        """Builds the mask from the batch, head, query and key indices. Before torch 2.6 the first two are None."""
        shape = [len(values) for values in ranges if values is not None]
        indices = [
            None if values is None else values.reshape(-1, *[1] * (3 - axis)) for axis, values in enumerate(ranges)
        ]
        mask = mask_function(*indices).expand(*shape).contiguous()
        if not _is_stock(mask_function):
            _check(mask_function, ranges, mask)
        return mask

    return expanded


def _is_stock(function: Any) -> bool:
    """Says whether a mask function is made only of those in ``transformers.masking_utils``, which all broadcast."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return False
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [part for value in held for part in (value if isinstance(value, (tuple, list)) else [value])]
    return all(map(_is_stock, filter(callable, parts)))


def _check(mask_function: Function, ranges: tuple[Any, ...], mask: Any) -> None:
    """Raises if the mask differs from what its function gives for a few single positions.

    A function that was written for one position at a time may reduce over all of them when it is broadcast.
    """
    *_, queries, keys = mask.shape
    places = [(query * (queries - 1) // 3, key * (keys - 1) // 3) for query in range(4) for key in range(4)]
    alone, together = [], []
    for number, (query, key) in enumerate(places if mask.numel() else ()):
        place = (number % len(mask), 0, query, key)
        indices = (None if values is None else values[at] for values, at in zip(ranges, place, strict=True))
        alone.append(mask_function(*indices).reshape(()))
        together.append(mask[place[-mask.dim() :]])
    if alone and not torch.equal(torch.stack(alone), torch.stack(together)):
        cause = "a custom mask function gives other values for whole ranges of positions than for each alone."
        raise context.refusal("compat-data.masks", f"{cause} Write it with indexing and comparisons only.")
