"""Convolutions and their backward through float32, a few samples of the batch at a time.

``geometry`` is the operators' stride, padding, dilation, transposed, output_padding and groups.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopatch.kernels import operands
from autopatch.kernels.half import casts


def why_stock(input: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> str:
    fits = input.dim() == weight.dim() and input.dim() in (3, 4, 5) and input.numel() and weight.numel()
    return "" if fits and all(x is None or x.dtype == input.dtype for x in (weight, bias)) else operands.MISFIT


def why_stock_backward(grad_output: Tensor, input: Tensor, weight: Tensor, *_: Any) -> str:
    return why_stock(input, weight, grad_output)


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    """Does ``aten._convolution``, whose ``args`` are the geometry and then flags for cuDNN."""
    layout = _memory_format(input, weight, args[:6])
    wide_weight, wide_bias = weight.float(), None if bias is None else bias.float()
    output = None
    for samples in _sample_spans(input):
        part = torch._convolution(input[samples].float(), wide_weight, wide_bias, *args)
        if output is None:
            output = _empty(input, (len(input), *part.shape[1:]), layout)
        output[samples].copy_(part)
    assert output is not None
    return output


def backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, bias_sizes: list[int] | None, *args: Any
) -> tuple[Tensor | None, ...]:
    """Does ``aten.convolution_backward``, whose ``args`` are the geometry and then which gradients are wanted."""
    layout, wanted = _memory_format(input, weight, args[:6]), args[6]
    wide_weight = weight.float()
    grad_input = _empty(input, input.shape, layout) if wanted[0] else None
    sums: dict[int, Tensor] = {}
    for samples in _sample_spans(input, grad_output):
        parts = torch.ops.aten.convolution_backward.default(
            grad_output[samples].float(), input[samples].float(), wide_weight, bias_sizes, *args
        )
        if grad_input is not None:
            grad_input[samples].copy_(parts[0])
        sums = {n: sums[n].add_(parts[n]) if sums else parts[n] for n in (1, 2) if wanted[n]}
    grad_weight = _empty(weight, weight.shape, layout).copy_(sums[1]) if wanted[1] else None
    return grad_input, grad_weight, sums[2].to(weight.dtype) if wanted[2] else None


def _sample_spans(*tensors: Tensor) -> list[slice]:
    batch, threads = len(tensors[0]), torch.get_num_threads()
    return operands.spans(batch, max(1, casts.TILE * batch // max(map(Tensor.numel, tensors)) // threads) * threads)


def _memory_format(input: Tensor, weight: Tensor, geometry: tuple[Any, ...]) -> torch.memory_format:
    """Returns the layout of stock's results, on which views and compiled code rely. In float32 it may be another."""
    if input.dim() == 3:
        return torch.contiguous_format
    backend = torch._C._select_conv_backend(input, weight, None, *geometry)
    layout: torch.memory_format = torch._C._conv_determine_backend_memory_format(input, weight, backend)
    return layout


def _empty(like: Tensor, shape: tuple[int, ...], layout: torch.memory_format) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
