"""Casts or copies the operands that an operator cannot take. It works on torch's and MindSpore's tensors alike."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base.types import Function

_MIXED = {"float32", "bfloat16"}
_HALF = ("float16", "bfloat16")


def _dtype_name(tensor: Any) -> str:
    return str(getattr(tensor, "dtype", None)).rpartition(".")[2].lower()


def are_mixed(*operands: Any) -> bool:
    """Says whether the operands are a mix of float32 and bfloat16, and of nothing else."""
    return {_dtype_name(operand) for operand in operands if operand is not None} == _MIXED


def _cast_back(result: Any, like: Any) -> Any:
    """Casts a float32 result to the dtype of ``like``. Any other dtype was chosen by autocast, and is kept."""
    return result.to(like.dtype) if _dtype_name(result) == "float32" else result


def mixed_linear(original: Function) -> Function:
    """Lets ``linear`` mix float32 and bfloat16. It computes in float32 and returns the weight's dtype."""

    @wraps(original)
    def linear(input: Any, weight: Any, bias: Any = None) -> Any:
        dtype = getattr(weight, "dtype", None)
        is_same_dtype = getattr(input, "dtype", None) is dtype and getattr(bias, "dtype", dtype) is dtype
        if is_same_dtype or not are_mixed(input, weight, bias) or _is_autocast(input):
            return original(input, weight, bias)
        return _cast_back(original(input.float(), weight.float(), None if bias is None else bias.float()), weight)

    return linear


def mixed_matmul(original: Function) -> Function:
    """Lets ``matmul`` mix float32 and bfloat16. It computes in float32 and returns the first operand's dtype."""

    @wraps(original)
    def matmul(input: Any, other: Any, **kwargs: Any) -> Any:
        is_same_dtype = getattr(input, "dtype", None) is getattr(other, "dtype", None)
        if is_same_dtype or not are_mixed(input, other) or _is_autocast(input):
            return original(input, other, **kwargs)
        out = kwargs.pop("out", None)
        result = _cast_back(original(input.float(), other.float(), **kwargs), input)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return matmul


def _is_autocast(tensor: Any) -> bool:
    """Says whether torch's autocast is on for the tensor's device, so that casting to float32 would be wasted."""
    if not hasattr(tensor, "__torch_dispatch__"):  # a MindSpore tensor
        return False
    import torch

    device_type = tensor.device.type
    return bool(torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type))


def contiguous_index(original: Function) -> Function:
    @wraps(original)
    def scatter_add(self: Any, dim: Any, index: Any, *args: Any, **kwargs: Any) -> Any:
        # An index built with expand() is strided, which the kernel cannot read.
        return original(self, dim, index.contiguous() if hasattr(index, "contiguous") else index, *args, **kwargs)

    return scatter_add


def _is_half_call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Says whether a ``masked_scatter`` call writes into a half-precision tensor from a half or float32 source."""
    # Each library has its own keyword for the source. A float32 source is rounded once either way.
    sources = [*args, *kwargs.values()]
    return _dtype_name(target) in _HALF and len(sources) == 1 and _dtype_name(sources[0]) in (*_HALF, "float32")


def masked_scatter_in_float32(original: Function) -> Function:
    @wraps(original)
    def masked_scatter(input: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_half_call(input, args, kwargs):
            return original(input, mask, *args, **kwargs)
        (source,) = *args, *kwargs.values()
        return original(input.float(), mask, source.float()).to(input.dtype)

    return masked_scatter


def masked_scatter_in_place(original: Function) -> Function:
    @wraps(original)
    def masked_scatter_(self: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_half_call(self, args, kwargs):
            return original(self, mask, *args, **kwargs)
        (source,) = *args, *kwargs.values()
        return self.copy_(self.float().masked_scatter(mask, source.float()).to(self.dtype))

    return masked_scatter_
