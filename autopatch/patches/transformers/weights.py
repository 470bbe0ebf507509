"""A stand-in for the attention weights, which a fused kernel does not compute."""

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
    """Attention weights, [batch, num_heads, q_len, kv_len], that are computed only if someone reads them.

    Eager attention returns its weights even if nobody has asked for them. A read runs the model's own code after all.
    """

    stock: Callable[[], Tensor]  # computes them, once
    is_current: Callable[[], bool]  # whether nothing has written to their inputs in place since the call
    _built: list[Tensor]

    @classmethod
    def of(cls: type[_Kind], function: Callable[[], Tensor], form: Tensor, *inputs: Tensor) -> _Kind:
        """Defers ``function``, which computes the weights from ``inputs``, under the current grad and autocast modes.

        ``form`` is a meta tensor with the shape and dtype of the weights.
        """
        device_type, has_grad, versions = inputs[0].device.type, torch.is_grad_enabled(), _versions(inputs)
        autocast: dict[str, Any] = {
            "enabled": torch.is_autocast_enabled(device_type),
            "dtype": torch.get_autocast_dtype(device_type),
        }
        built: list[Tensor] = []

        def is_current() -> bool:
            return _versions(inputs) == versions

        def stock() -> Tensor:
            if not built:
                if not is_current():
                    cause = "attention weights were read after their keys had changed. Pass output_attentions=True."
                    raise context.refusal("kernels-transformers.attention", cause)
                with torch.set_grad_enabled(has_grad), torch.autocast(device_type, **autocast):
                    built.append(function())
            return built[0]

        weights = cls(form, inputs[0].device, stock)
        weights.stock, weights.is_current, weights._built = stock, is_current, built
        return weights

    @property
    def was_read(self) -> bool:
        return bool(self._built)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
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
