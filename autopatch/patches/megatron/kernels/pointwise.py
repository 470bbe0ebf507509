"""Sends Megatron's rotary embedding and its fused SwiGLU to the kernels."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels.rotary import deinterleave, rotate
from autopatch.kernels.swiglu import swiglu_of_halves
from autopatch.patches.stock_torch import Replaced

_IN_ROTARY, _IN_SWIGLU = Replaced("cat", "stack", "__mul__", "__add__"), Replaced("silu", "__mul__")
_LATENT_OPTIONS = ("multi_latent_attention", "mla_rotary_interleaved")  # the older name, and the newer
_ROTARY_OPTIONS = {"rotary_interleaved", "mscale", *_LATENT_OPTIONS}
_UNSUPPORTED_SWITCHES = ("inverse", "mla_output_remove_interleaving")


def rotary(original: Function) -> Function:
    @wraps(original)
    def apply(t: Tensor, freqs: Tensor, *args: Any, **options: Any) -> Any:
        asked = {name for name, value in options.items() if name not in _UNSUPPORTED_SWITCHES or value}
        if args or asked - _ROTARY_OPTIONS or not t.dim() == freqs.dim() == 4 or _IN_ROTARY.why_changed():
            return original(t, freqs, *args, **options)
        rotary_dim = freqs.size(-1)
        rotated = t if rotary_dim == t.size(-1) else t[..., :rotary_dim]
        if next((options[name] for name in _LATENT_OPTIONS if options.get(name) is not None), False):
            rotated = deinterleave(rotated)
        mscale, interleaved = options.get("mscale", 1.0), options.get("rotary_interleaved", False)
        bound = None if isinstance(mscale, Tensor) else abs(mscale)
        cos, sin = ((table * mscale).to(t.dtype) for table in (freqs.cos(), freqs.sin()))
        rotated, cos, sin = (part.transpose(0, 1) for part in (rotated, cos, sin))  # the batch comes first
        rotated = rotate(rotated, cos, sin, interleaved=interleaved, bound=bound).transpose(0, 1)
        return rotated.contiguous() if rotary_dim == t.size(-1) else torch.cat([rotated, t[..., rotary_dim:]], -1)

    return apply


def swiglu(original: Function) -> Function:
    @wraps(original)
    def bias_swiglu_impl(input: Tensor, bias: Tensor | None, *args: Any, **options: Any) -> Any:
        # The options ask to save the input in FP8 or to offload it, which the kernel does not do.
        if any(args) or any(options.values()) or _IN_SWIGLU.why_changed():
            return original(input, bias, *args, **options)
        return swiglu_of_halves(input if bias is None else input + bias)

    return bias_swiglu_impl
