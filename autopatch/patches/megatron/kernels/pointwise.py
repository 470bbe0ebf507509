"""Sends Megatron's rotary embedding and its fused SwiGLU to the kernels."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels.rotary import regrouped, rotate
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
        width = freqs.size(-1)
        turned = t if width == t.size(-1) else t[..., :width]
        if next((options[name] for name in _LATENT_OPTIONS if options.get(name) is not None), False):
            turned = regrouped(turned)
        mscale, interleaved = options.get("mscale", 1.0), options.get("rotary_interleaved", False)
        bound = None if isinstance(mscale, Tensor) else abs(mscale)
        cos, sin = ((table * mscale).to(t.dtype) for table in (freqs.cos(), freqs.sin()))
        turned, cos, sin = (part.transpose(0, 1) for part in (turned, cos, sin))  # the batch comes first
        turned = rotate(turned, cos, sin, interleaved=interleaved, bound=bound).transpose(0, 1)
        return turned.contiguous() if width == t.size(-1) else torch.cat([turned, t[..., width:]], -1)

    return apply


def swiglu(original: Function) -> Function:
    @wraps(original)
    def bias_swiglu_impl(input: Tensor, bias: Tensor | None, *args: Any, **options: Any) -> Any:
        # An option asks it to keep its input in FP8, or on the host.
        if any(args) or any(options.values()) or _IN_SWIGLU.why_changed():
            return original(input, bias, *args, **options)
        return swiglu_of_halves(input if bias is None else input + bias)

    return bias_swiglu_impl
