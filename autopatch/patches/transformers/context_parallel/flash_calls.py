"""Finds out what a call of transformers' ``flash_attention_forward`` computes.

Its rules for windows, padding and packing change between releases. So the function itself runs, on narrow stand-ins
for its tensors, and is stopped where it would call flash-attn.
"""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels.attention import AttentionOptions, Packing
from autopatch.kernels.memo import TensorMemo
from autopatch.kernels.stock import Stock
from autopatch.patches import context
from autopatch.patches.fusing import layers, recognition
from autopatch.patches.transformers.context_parallel import RULE
from autopatch.patches.transformers.flash_names import is_flash
from autopatch.patches.transformers.kernels.attention import is_stock

_is_reading: ContextVar[bool] = ContextVar("autopatch_reading_flash", default=False)
_LOADER = "lazy_import_flash_attention"
_KNOWN = {
    "causal", "softmax_scale", "dropout_p", "window_size", "softcap", "s_aux", "learnable_sink", "deterministic",
    "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k",
}  # fmt: skip


class Call(NamedTuple):
    options: AttentionOptions
    packing: Packing | None
    dtype: torch.dtype  # to which transformers casts the inputs


class _Reached(Exception):
    """Carries the flash-attn function that was about to be called, and its arguments."""


def _stopping(original: Function) -> Function:
    def stop(function: Function, *args: Any, **kwargs: Any) -> None:
        raise _Reached(function, args, kwargs)

    def lazy_import_flash_attention(*args: Any, **kwargs: Any) -> Any:
        loaded = original(*args, **kwargs)
        if not _is_reading.get():
            return loaded
        (padded, packed, *others), *rest = loaded
        return (partial(stop, padded), partial(stop, packed), *others), *rest

    return lazy_import_flash_attention


def read(function: Function, module: nn.Module, memo: TensorMemo, /, *tensors: Any, **keywords: Any) -> Call | Stock:
    """``tensors`` are the query, key and value, with the whole sequence's shape, and the mask."""
    from transformers import modeling_flash_attention_utils as utils

    query, key, value, mask = tensors
    name, loader = module.config._attn_implementation, getattr(utils, _LOADER, None)  # type: ignore[union-attr]
    inner = function.__globals__.get("_flash_attention_forward")
    if not (is_flash(name) and loader and is_stock(inner, "_flash_attention_forward")):
        return Stock(f"it runs {name} by other code than transformers' and flash-attn's")
    if reason := recognition.why_no_kernel(query, key, value):
        return Stock(reason)
    if layers.lacks(loader, RULE):
        context.assign(utils, _LOADER, layers.looking_like(loader, _stopping(loader), RULE))

    token = _is_reading.set(True)
    try:
        function(module, *(x.new_zeros(len(x), 1, x.size(2), 1) for x in (query, key, value)), mask, **keywords)
        return Stock("it did not call flash-attn")
    except _Reached as reached:
        target, args, given = reached.args
    finally:
        _is_reading.reset(token)
    unknown = sorted(name for name, item in given.items() if name not in _KNOWN and item is not None)
    if "flash" not in getattr(target, "__globals__", {}).get("__name__", "") or len(args) != 3 or unknown:
        return Stock(f"it calls flash-attn with {unknown[0]}" if unknown else "it does not call flash-attn's function")

    packing = _packing(given, mask, memo, len(query), query.size(2)) if "cu_seqlens_q" in given else None
    if isinstance(packing, Stock):
        return packing
    left, right = (None if side < 0 else side for side in given.get("window_size", (-1, -1)))
    options = AttentionOptions(
        query.size(3) ** -0.5 if given.get("softmax_scale") is None else given["softmax_scale"],
        left=left,
        right=0 if given.get("causal") else right,
        sinks=given.get("s_aux", given.get("learnable_sink")),
        dropout=given.get("dropout_p", 0.0),
        softcap=given.get("softcap") or 0.0,
    )
    return Call(options, packing, args[0].dtype)


def _packing(given: dict[str, Any], mask: Tensor | None, memo: TensorMemo, batch: int, total: int) -> Packing | Stock:
    """Returns where the sequences that flash-attn would get lie in the batch, from which the mask has cut padding."""

    def find() -> Packing | Stock:
        edges = given["cu_seqlens_q"].tolist()
        real = range(batch * total) if mask is None else mask.flatten().nonzero()[:, 0].tolist()
        fits = edges[0] == 0 and edges[-1] == len(real) and (mask is None or mask.shape == (batch, total))
        if not fits or edges != sorted(edges) or edges != given["cu_seqlens_k"].tolist():
            return Stock("its packed sequences do not cover its queries and keys alike")
        found = [(real[start], real[stop - 1], stop - start) for start, stop in pairwise(edges) if start < stop]
        if any(last - first + 1 != length or first // total != last // total for first, last, length in found):
            return Stock("a sequence has padding inside it, or lies in two rows of the batch")
        return Packing([first for first, _, _ in found], [length for _, _, length in found])

    return find() if mask is None else memo.get(mask, "packing", find)
