"""Computes Megatron's gradient norm, clipping and zero count on many tensors at once, without Apex."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.patches.arguments import editing

_BUCKET_SIZE = 2**24  # elements, so that the copy stays small beside the gradients


def _are_plain(tensors: list[Any]) -> bool:
    """Says whether one foreach operator can take all the tensors: plain, non-empty, and of one device and dtype."""
    is_plain = all(type(tensor) in (Tensor, nn.Parameter) and tensor.numel() for tensor in tensors)
    return is_plain and len({(tensor.device, tensor.dtype) for tensor in tensors}) == 1


def l2_norm(original: Function) -> Function:
    @wraps(original)
    def local_multi_tensor_l2_norm(
        chunk_size: int, noop_flag: Tensor, tensor_lists: Any, *args: Any, **kwargs: Any
    ) -> Any:
        tensors = [tensor for tensors in tensor_lists for tensor in tensors if tensor.numel()]
        if not _are_plain(tensors) or tensors[0].device != noop_flag.device:
            return original(chunk_size, noop_flag, tensor_lists, *args, **kwargs)
        with torch.no_grad():
            return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors))).float()[None], None

    return local_multi_tensor_l2_norm


def scale(original: Function) -> Function:
    @wraps(original)
    def local_multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: Any, scale: Any) -> Any:
        sources, targets = tensor_lists[:2]
        is_in_place = list(map(id, sources)) == list(map(id, targets))  # as in clipping
        tensors = [tensor for tensor in targets if tensor.numel()]
        if not (is_in_place and isinstance(scale, float) and _are_plain(tensors)):
            return original(chunk_size, noop_flag, tensor_lists, scale)
        torch._foreach_mul_(tensors, scale)
        return None

    return local_multi_tensor_scale


def count_zeros(original: Function) -> Function:
    """Gives ``count_zeros_fp32`` a few concatenated gradients in place of many small ones, as no foreach op counts."""
    return editing(original, parameters=lambda given: given if isinstance(given, Tensor) else _bucketed(given))


def _bucketed(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yields stand-in parameters, each with the concatenated gradients of a bucket of real ones.

    Megatron decides from a parameter's attributes whether to count it, so a bucket's parameters have the same ones.
    """
    alike: dict[Hashable, list[Tensor]] = {}
    for parameter in parameters:
        if not _are_plain([parameter, parameter.grad]) or hasattr(parameter, "decoupled_grad"):
            yield parameter
        else:
            attributes = frozenset((name, _identity(value)) for name, value in _attributes(parameter).items())
            alike.setdefault((parameter.device, parameter.dtype, attributes), []).append(parameter)
    for group in alike.values():
        bucket: list[Tensor] = []
        size = 0
        for parameter in group:
            if size + parameter.numel() > _BUCKET_SIZE and bucket:
                yield _concatenated(bucket)
                bucket, size = [], 0
            bucket.append(parameter)
            size += parameter.numel()
        yield _concatenated(bucket)


def _attributes(parameter: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(parameter).items() if not isinstance(value, Tensor)}


def _identity(value: Any) -> Hashable:
    return value if isinstance(value, bool | int | str) else ("object", id(value))


def _concatenated(parameters: list[Tensor]) -> Tensor:
    if len(parameters) == 1:
        return parameters[0]
    gradient = torch.cat([parameter.grad.detach().reshape(-1) for parameter in parameters])  # type: ignore[union-attr]
    joined = gradient.detach()
    joined.grad = gradient
    vars(joined).update(_attributes(parameters[0]))
    return joined
