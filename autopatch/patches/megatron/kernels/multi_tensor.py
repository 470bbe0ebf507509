"""Megatron's gradient norm, clipping and count of zeros, for many tensors in each call."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.patches.arguments import editing

_JOINED_AT_ONCE = 2**24  # elements, so that the copy stays small beside the gradients


def _are_plain(tensors: list[Any]) -> bool:
    """Whether a foreach operator can take them together."""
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
    """No foreach operator counts, so Megatron is given a few long gradients in place of many short ones."""
    return editing(original, parameters=lambda given: given if isinstance(given, Tensor) else _joined(given))


def _joined(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """Megatron decides by a parameter's attributes whether it counts, so only those that have the same are joined."""
    alike: dict[Hashable, list[Tensor]] = {}
    for parameter in parameters:
        if not _are_plain([parameter, parameter.grad]) or hasattr(parameter, "decoupled_grad"):
            yield parameter
        else:
            marks = frozenset((name, _identity(value)) for name, value in _marks(parameter).items())
            alike.setdefault((parameter.device, parameter.dtype, marks), []).append(parameter)
    for group in alike.values():
        waiting: list[Tensor] = []
        size = 0
        for parameter in group:
            if size + parameter.numel() > _JOINED_AT_ONCE and waiting:
                yield _as_one(waiting)
                waiting, size = [], 0
            waiting.append(parameter)
            size += parameter.numel()
        yield _as_one(waiting)


def _marks(parameter: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(parameter).items() if not isinstance(value, Tensor)}


def _identity(value: Any) -> Hashable:
    return value if isinstance(value, bool | int | str) else ("object", id(value))


def _as_one(parameters: list[Tensor]) -> Tensor:
    if len(parameters) == 1:
        return parameters[0]
    gradient = torch.cat([parameter.grad.detach().reshape(-1) for parameter in parameters])
    joined = gradient.detach()
    joined.grad = gradient
    vars(joined).update(_marks(parameters[0]))
    return joined
