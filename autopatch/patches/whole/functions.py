"""Says which calls of torch's functions treat each token by itself, and so may run on a shard of the sequence.

A dimension is counted from the end here, as broadcasting counts it. A function that is not known is never run so.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WIDEST_PRODUCT = 16384  # a wider one is likely to be logits, which would cost far more to gather than its input
# Pointwise functions that lack torch's tag in some release, or have another name than their operator.
_POINTWISE = frozenset([
    "rdiv", "rpow", "floordiv", "floor_divide", "invert", "and", "iand", "or", "ior", "xor", "ixor", "multiply",
    "divide", "subtract", "gelu", "elu", "celu", "selu", "mish", "relu6", "leaky_relu", "softplus", "hardtanh",
    "hardswish", "hardsigmoid", "log_sigmoid", "masked_fill", "polar", "dropout",
])  # fmt: skip
_TAGGED_BUT_NOT_POINTWISE = frozenset(["max", "min", "equal", "frexp", "rrelu", "clone"])
_NORMS = ("layer_norm", "rms_norm")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "logsumexp")


class Plan(NamedTuple):
    """How a call runs on shards. The operands that are not ``aligned`` serve all tokens, as a weight does."""

    aligned: Sequence[Tensor]  # those that broadcast against the tokens, and are cut where they have them
    writes: bool = False  # whether it overwrites its first argument
    draws: bool = False  # whether it draws random numbers
    projects: bool = False  # whether it is a product that changes the width of the tokens


@cache
def _is_pointwise(name: str) -> bool:
    name = name.strip("_")
    if name in _POINTWISE or name in _TAGGED_BUT_NOT_POINTWISE:
        return name in _POINTWISE
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def plan(function: Any, args: Sequence[Any], kwargs: dict[str, Any], sharded: Tensor, dim: int) -> Plan | None:
    """Returns the plan for a call in which ``sharded`` has its tokens along ``dim``, or None if it needs them all."""
    name = getattr(function, "__name__", "")
    is_torchs = (getattr(function, "__module__", None) or "torch").startswith("torch")
    if not args or not is_torchs or function.__class__.__module__ == "torch._ops" or kwargs.get("out") is not None:
        return None

    def given(position: int, keyword: str, default: Any = None) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword, default)

    def spares_tokens(dims: Any) -> bool:
        dims = dims if isinstance(dims, list | tuple) else [dims]
        return bool(dims) and all(isinstance(each, int) and (each - dim) % sharded.dim() for each in dims)

    if name == "cat":
        parts = args[0]
        is_even = all(part.dim() == sharded.dim() and part.size(dim) == sharded.size(dim) for part in parts)
        return Plan(parts) if is_even and spares_tokens(given(1, "dim", 0)) else None
    if name in ("matmul", "__matmul__") and len(args) == 2 and min(args[0].dim(), args[1].dim()) >= 2:
        left, right = args
        is_rows = left is sharded and dim == -2 and right.size(-1) <= _WIDEST_PRODUCT
        is_columns = right is sharded and dim == -1
        return Plan([sharded], projects=is_rows and right.size(-1) != right.size(-2)) if is_rows or is_columns else None
    if name == "linear":
        weight = given(1, "weight")
        is_safe = args[0] is sharded and dim < -1 and weight.dim() == 2 and len(weight) <= _WIDEST_PRODUCT
        return Plan([sharded], projects=len(weight) != weight.size(1)) if is_safe else None
    if name in (*_NORMS, *_REDUCTIONS, "softmax", "log_softmax"):
        if name in _NORMS:
            shape = given(1, "normalized_shape")
            is_safe = isinstance(shape, list | tuple) and len(shape) < -dim
        else:
            is_safe = spares_tokens(given(1, "dim")) and (name not in _REDUCTIONS or given(2, "keepdim") is True)
        return Plan([sharded]) if is_safe and args[0] is sharded else None
    if not name or not _is_pointwise(name) or (name == "where" and len(args) + len(kwargs) == 1):
        return None
    is_augmented = name in ("__iand__", "__ior__", "__ixor__")
    writes = is_augmented or bool(kwargs.get("inplace")) or (name.endswith("_") and not name.endswith("__"))
    return Plan([x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)], writes, name.startswith("dropout"))
