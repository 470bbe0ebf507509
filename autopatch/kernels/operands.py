"""Examines the arguments of aten's products and of its CPU flash kernel, for the kernels that stand in for these."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

MISFIT = "arguments that do not fit each other"  # torch's own kernel raises the error
FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


def spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def why_not_a_product(
    addend: Tensor | None, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None
) -> str:
    """Says why these are not the plain arguments of ``out = beta * addend + alpha * (left @ right)``, or returns ""."""
    shape = (*left.shape[:-1], right.shape[-1])
    if right.shape[:-1] != (*left.shape[:-2], left.shape[-1]) or complex in (type(beta), type(alpha)):
        return MISFIT
    if any(tensor is not None and tensor.dtype != left.dtype for tensor in (right, addend, out)):
        return MISFIT
    if addend is not None and not _broadcasts(addend, shape):
        return MISFIT
    if alpha == 0:  # whether a NaN in an operand then shows depends on torch's library
        return "an alpha of 0"
    if out is None or (out is not addend and not out.numel()):
        return ""
    if out.shape != shape or _overlaps_itself(out):
        return MISFIT
    inputs = (left, right, None if addend is out else addend)
    return "an output that overlaps an input" if any(_overlap(out, tensor) for tensor in inputs) else ""


def _broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)


def _overlaps_itself(tensor: Tensor) -> bool:
    last = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= last:
            return True
        last += (size - 1) * stride
    return False


def _overlap(first: Tensor, second: Tensor | None) -> bool:
    """Says whether the ranges of addresses of two tensors overlap. Slices of one flat buffer do not."""

    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return second is not None and first.data_ptr() < end(second) and second.data_ptr() < end(first)


def product_output(left: Tensor, right: Tensor, out: Tensor | None) -> Tensor:
    """Returns the tensor to write a product into. As in torch, an empty ``out`` is resized."""
    shape = (*left.shape[:-1], right.shape[-1])
    return left.new_empty(shape) if out is None else out if out.numel() else out.resize_(shape)


def why_not_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> str:
    """Says why these are not plain arguments of the flash kernel, or returns ""."""
    if dropout_p or any(x.dtype != query.dtype or x.dim() != 4 or not x.numel() for x in (query, key, value)):
        return MISFIT
    if key.shape != value.shape or key.shape[::3] != query.shape[::3] or query.size(1) % key.size(1):
        return MISFIT
    if attn_mask is None:
        return ""
    is_plain = attn_mask.dtype in (query.dtype, torch.float32) and attn_mask.dim() in (2, 4)
    return "" if is_plain and _broadcasts(attn_mask, (*query.shape[:3], key.size(2))) else MISFIT


def why_not_attention_backward(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, *args: Any, **kw: Any
) -> str:
    if any(x.dtype != query.dtype or x.shape != query.shape for x in (grad_output, output)):
        return MISFIT
    if lse.dtype != torch.float32 or lse.shape != query.shape[:3]:
        return MISFIT
    return why_not_attention(query, key, value, *args, **kw)


def attention_outputs(operator: OpOverload, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Returns empty results for a call of the flash kernel, with the strides on which compiled code relies."""
    layouts = _result_layouts(operator, *((tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors))
    return tuple(tensors[0].new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts)


@lru_cache(256)  # torch works these out in Python, which a ring's many small calls would feel
def _result_layouts(operator: OpOverload, *layouts: _Layout) -> list[_Layout]:
    inputs = (torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in layouts)
    # ``to`` gives a tensor with gaps the dense strides of the same order.
    results = operator(*(tensor.to("meta", copy=True) for tensor in inputs), 0.0, False)
    return [(result.shape, result.stride(), result.dtype) for result in results]
