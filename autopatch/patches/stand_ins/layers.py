"""What the layers of Apex and Liger have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels import norm


def is_traced() -> bool:
    """Says whether torch.compile or torch.jit.trace is recording, and so needs plain operators."""
    is_jit_tracing: bool = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return is_jit_tracing or torch.compiler.is_compiling()


def as_autograd_function(function: Function) -> Any:
    """Returns a class whose ``apply`` is a differentiable function, for scripts that call ``SomeFunction.apply``."""
    return type(function.__name__, (), {"apply": staticmethod(function)})


def rms_norm(x: Tensor, weight: Tensor | None, shape: Sequence[int], eps: float) -> Tensor:
    """Normalises ``x`` over its last dimensions, ``shape``. The result has the wider dtype of ``x`` and ``weight``."""
    if x.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(f"An input of shape {list(x.shape)} does not end in the normalized shape {list(shape)}.")
    weight = x.new_ones(tuple(shape)) if weight is None else weight
    dtype = torch.promote_types(x.dtype, weight.dtype)
    x, weight = x.to(dtype), weight.to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        if is_traced():
            return F.rms_norm(x, list(shape), weight, eps)
        rows = x.flatten(-len(shape))
        return norm.rms_norm(rows if rows.dim() > 1 else rows[None], weight.flatten(), eps).view(x.shape)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], eps: float) -> Tensor:
    """Is ``F.layer_norm`` without autocast. The result has the wider dtype of ``x`` and ``weight``."""
    dtype = x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)
    weight, bias = (None if part is None else part.to(dtype) for part in (weight, bias))
    with torch.autocast(x.device.type, enabled=False):
        return F.layer_norm(x.to(dtype), tuple(shape), weight, bias, eps)
