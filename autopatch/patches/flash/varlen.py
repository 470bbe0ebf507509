"""Serves torch's ``varlen_attn``, which has only CUDA kernels."""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.flash import attention

_RULE = "device-attention.varlen"
_SERVED = (
    "query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k", "is_causal", "return_aux", "scale",
    "window_size", "enable_gqa", "seqused_k", "block_table", "num_splits",
)  # fmt: skip


def varlen_attn(original: Function) -> Function:
    parameters = inspect.signature(original).parameters  # they differ between torch's releases
    positional = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    required, names = positional[:7], tuple(parameters)

    @wraps(original)
    def attend(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        is_valid = len(given) == len(args) + len(kwargs) and all(name in names for name in given)
        if not is_valid or any(name not in given for name in required) or given["query"].device.type == "cuda":
            return original(*args, **kwargs)
        attention.refuse_given(_RULE, "varlen_attn", **{name: given[name] for name in given if name not in _SERVED})
        query, key, value, cu_seq_q, cu_seq_k = (given[name] for name in required[:5])
        if "enable_gqa" in names and not given.get("enable_gqa") and query.size(1) != key.size(-2):
            return original(*args, **kwargs)  # it raises
        outcomes.count_layer(_RULE, "varlen_attn")
        seqused_k = given.get("seqused_k")
        if given.get("block_table") is not None:
            if seqused_k is None:
                raise context.refusal(_RULE, "varlen_attn needs seqused_k with a block_table.")
            key, value, cu_seq_k = attention.unpaged(key, value, given["block_table"], seqused_k)
            seqused_k = None
        options = attention.options(query, given.get("scale"), given.get("is_causal", False), given.get("window_size"))
        output = attention.varlen(query, key, value, options, cu_seq_q, cu_seq_k, None, seqused_k)
        if given.get("return_aux") is None or not given["return_aux"].lse:
            return output
        return output, attention.varlen_lse(query, key, options, cu_seq_q, cu_seq_k, None, seqused_k)

    return attend
