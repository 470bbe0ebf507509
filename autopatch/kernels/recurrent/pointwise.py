"""The short convolution and the norms around a recurrent layer."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels.recurrent.chunks import kernel, sequence_numbers, upcast


@kernel
def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, seq_idx: Tensor | None = None, silu: bool = False
) -> Tensor:
    """Convolves each channel of ``x`` [batch, seq, channels] with its row of ``weight`` [channels, width].

    The last weight multiplies the token itself, and the others its predecessors in the same packed sequence.
    """
    dtype, x, taps = x.dtype, upcast(x), upcast(weight).T.contiguous().unbind()
    numbers = None if seq_idx is None else sequence_numbers(seq_idx, x)[..., None]
    output = x * taps[-1] if bias is None else x * taps[-1] + bias
    for back in range(1, min(len(taps), x.size(1))):
        earlier = x[:, :-back]
        if numbers is not None:
            earlier = earlier.masked_fill(numbers[:, back:] != numbers[:, :-back], 0)
        output = output + F.pad(earlier * taps[-1 - back], (0, 0, back, 0))
    return (F.silu(output) if silu else output).to(dtype)


@kernel
def gated_rms_norm(
    x: Tensor, weight: Tensor, gate: Tensor | None, eps: float, group_size: int | None, norm_before_gate: bool
) -> Tensor:
    """Normalises each run of ``group_size`` channels, and multiplies by ``silu(gate)`` before or after that."""
    dtype, x, factor = x.dtype, upcast(x), None if gate is None else F.silu(upcast(gate))
    if factor is not None and not norm_before_gate:
        x = x * factor
    groups = torch.unflatten(x, -1, (-1, group_size or x.size(-1)))
    output = (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight
    return (output * factor if factor is not None and norm_before_gate else output).to(dtype)


@kernel
def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """Scales the last dimension to length 1."""
    wide = upcast(x)
    return (wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)
