"""Rotary position embedding (RoPE): rotates each pair of channels by an angle that depends on the position."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.gradients import TensorFunction, may_overwrite
from autopatch.kernels.memo import TensorMemo

_bounds = TensorMemo()


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, bound: float | None = None) -> Tensor:
    """Applies RoPE to ``x`` [..., head_dim]. The tables ``cos`` and ``sin`` have its dtype and head_dim.

    Channel i pairs with channel i + head_dim / 2 or, if ``interleaved``, with its neighbour. ``bound`` is an upper
    bound on the magnitude of the tables' entries; without it, an NPU runs a few more operators to find one.
    """
    if devices.is_npu(x):
        if devices.is_supported("npu_rotary_mul", _npu_limits(x, cos, sin, interleaved)):
            return devices.first_order_only(_on_npu(x, cos, sin, "interleave" if interleaved else "half", bound))
    elif not (cos.requires_grad or sin.requires_grad) and may_overwrite():
        return _Rotation.apply(x, cos, sin, interleaved) if x.requires_grad else _rotated(x, cos, sin, interleaved)
    return by_formula(x, cos, sin, interleaved=interleaved)


def bound_of(cos: Tensor, sin: Tensor) -> float | None:
    """Returns the ``bound`` to give ``rotate``, or None off an NPU. It costs one host sync for each new table."""
    if not (devices.is_npu(cos) and cos.numel() and sin.numel()):
        return None
    return max(_bounds.get(table, "bound", partial(_read_bound, table)) for table in (cos, sin))


def _read_bound(table: Tensor) -> float:
    return float(_integer_bound(table))


def _integer_bound(table: Tensor) -> Tensor:
    """Returns the smallest positive integer that no finite entry exceeds in magnitude.

    NaNs and infinities are left out, so that they spoil no token but their own.
    """
    return table.detach().nan_to_num(0, 0, 0).abs().amax().ceil().clamp(min=1)


def _on_npu(x: Tensor, cos: Tensor, sin: Tensor, mode: Literal["half", "interleave"], bound: float | None) -> Tensor:
    """Calls ``npu_rotary_mul``, which needs tables within [-1, 1].

    YaRN's are larger, so they are scaled down and the output up. For the usual factor of 2, that changes no rounding.
    """
    import torch_npu

    rotary_mul: Callable[..., Tensor] = torch_npu.npu_rotary_mul
    if bound is not None and bound <= 1:
        return rotary_mul(x, cos, sin, rotary_mode=mode)
    scale = _integer_bound(torch.stack([cos, sin])) if bound is None else math.ceil(bound)
    return rotary_mul(x, cos / scale, sin / scale, rotary_mode=mode) * scale


def by_formula(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Applies RoPE with plain out-of-place operators, so that the tables get gradients too."""
    first, second = _pairs(x, interleaved)
    partners = torch.stack([-second, first], -1 if interleaved else -2).flatten(-2)
    return x * cos + partners * sin


def deinterleave(x: Tensor) -> Tensor:
    """De-interleaves the last dimension, (a0, b0, a1, b1) to (a0, a1, b0, b1), as MLA does before RoPE."""
    pairs: Tensor = x.unflatten(-1, (-1, 2))
    return pairs.transpose(-1, -2).flatten(-2)


def _npu_limits(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> dict[str, bool]:
    if not (x.dim() == cos.dim() == 4 and cos.shape == sin.shape and x.numel()):
        return {"an input that is empty, or has not 4 dimensions": True}
    tokens_first = cos.shape[1:3] == (x.size(1), 1) and x.shape[1:3] != (1, 1)
    batch, num_heads, head_dim = x.size(0), x.size(2 if tokens_first else 1), x.size(3)
    tokens_axis = 1 if tokens_first else 2
    is_per_token = cos.size(3 - tokens_axis) == 1 and cos.size(tokens_axis) == x.size(tokens_axis)
    return {
        devices.NOT_AN_NPU_FLOAT: x.dtype not in devices.NPU_FLOATS,
        "tables that are not one row for each token": not is_per_token,
        "a head size of 896 or more": head_dim >= 896,
        "a head size that is no multiple of 32 bytes": not tokens_first and head_dim * x.element_size() % 32 > 0,
        "1,000 or more sequences or heads": (batch * num_heads if interleaved else max(batch, num_heads)) >= 1000,
        "interleaved pairs with a table for each sequence": interleaved and cos.size(0) > 1,
    }


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = x.size(-1) // 2
    return (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backwards: bool = False) -> Tensor:
    output = x * cos
    (first, second), (first_sin, second_sin) = _pairs(x, interleaved), _pairs(sin, interleaved)
    first_output, second_output = _pairs(output, interleaved)
    first_output.addcmul_(second, second_sin if backwards else first_sin, value=1 if backwards else -1)
    second_output.addcmul_(first, first_sin if backwards else second_sin, value=-1 if backwards else 1)
    return output


class _Rotation(TensorFunction):
    """RoPE with a hand-written backward. Autograd's would fill a full-size tensor with zeros for each half."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotated(x, cos, sin, interleaved)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad_output, cos, sin, ctx.interleaved, backwards=True), None, None, None
