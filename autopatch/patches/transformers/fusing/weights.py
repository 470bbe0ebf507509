"""Attention weights that no kernel has computed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from autopatch.kernels.deferred import Deferred
from autopatch.patches import context

_Kind = TypeVar("_Kind", bound="Weights")


class Weights(Deferred):
    """Nobody asked for them, yet the caller gets them. If it reads them after all, the stock function makes them."""

    stock: Callable[[], Tensor]
    is_current: Callable[[], bool]  # whether nothing has written to their inputs since
    _built: list[Tensor]

    @classmethod
    def of(cls: type[_Kind], function: Callable[[], Tensor], form: Tensor, *inputs: Tensor) -> _Kind:
        kind, has_grad, versions = inputs[0].device.type, torch.is_grad_enabled(), _versions(inputs)
        autocast = {"enabled": torch.is_autocast_enabled(kind), "dtype": torch.get_autocast_dtype(kind)}
        built: list[Tensor] = []

        def is_current() -> bool:
            return _versions(inputs) == versions

        def stock() -> Tensor:
            if not built:
                if not is_current():
                    cause = "attention weights were read after their keys had changed. Pass output_attentions=True."
                    raise context.refusal("kernels-transformers.attention", cause)
                with torch.set_grad_enabled(has_grad), torch.autocast(kind, **autocast):
                    built.append(function())
            return built[0]

        weights = cls(form, inputs[0].device, stock)
        weights.stock, weights.is_current, weights._built = stock, is_current, built
        return weights

    @property
    def was_read(self) -> bool:
        return bool(self._built)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(function, "__self__", function), "__name__", "")
        if name in ("retain_grad", "register_hook"):
            cause = "the loss does not pass through weights that were not asked for. Pass output_attentions=True."
            raise context.refusal("kernels-transformers.attention", cause)
        if name not in ("shape", "size", "dim", "ndim", "device"):
            args, kwargs = tree_map_only(Weights, lambda weights: weights.stock(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def _versions(tensors: tuple[Tensor, ...]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]
