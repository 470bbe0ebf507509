"""Provides the rotary embedding on MindSpore, whose own operator has a kernel only on Ascend."""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any

import mindspore
from mindspore import ops

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.patches import context


def rotary_position_embedding(x: Any, cos: Any, sin: Any, mode: int = 0) -> Any:
    """Stands in for MindSpeed's operator. ``mode`` 0 pairs the two halves of the channels, and 1 pairs neighbours."""
    if not isinstance(x, mindspore.Tensor):  # both libraries are installed, and --enable turned this on
        from autopatch.patches.torch.npu import rotary

        return rotary.rotary_position_embedding(x, cos, sin, mode)
    # mindtorch cannot use a tensor that it did not make.
    if hasattr(ops, "rotary_position_embedding") and context.adapter() != "mindtorch" and _has_a_kernel():
        return ops.rotary_position_embedding(x, cos, sin, mode)
    return _by_formula(x, cos, sin, mode)


def on_any_hardware(original: Function) -> Function:
    @wraps(original)
    def rotary_position_embedding(x: Any, cos: Any, sin: Any, mode: int = 0) -> Any:
        return (original if _has_a_kernel() else _by_formula)(x, cos, sin, mode)

    return rotary_position_embedding


def _has_a_kernel() -> bool:
    is_ascend = bool(mindspore.get_context("device_target") == "Ascend")
    if not is_ascend:
        outcomes.count_fallback("rotary_position_embedding", "MindSpore is not on Ascend")
    return is_ascend


def _by_formula(x: Any, cos: Any, sin: Any, mode: int) -> Any:
    if mode not in (0, 1):
        raise context.refusal("compat-mindspore.rotary", f"mode is 0 (halves) or 1 (interleaved), not {mode!r}.")
    wide, axis = x.float(), -1 if mode else -2  # the CPU has few kernels for bfloat16
    library = sys.modules.get(context.adapter() or "", ops)
    first, second = library.split(wide.reshape(*x.shape[:-1], *((-1, 2) if mode else (2, -1))), 1, axis)
    partners = library.cat([-second, first], axis).reshape(x.shape)
    return (wide * cos.float() + partners * sin.float()).to(x.dtype)
