"""Caches results that are computed from a tensor's values, since each read of a device tensor is a host sync."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_Result = TypeVar("_Result")


class TensorMemo:
    """Caches results per tensor. Equal views of one storage share them, and they are freed with that storage.

    An in-place operator invalidates a result, through the tensor's version counter. A write by a collective or through
    NumPy does not, so a cache for masks must not outlive the forward pass that it serves.
    """

    def __init__(self) -> None:
        self._results: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, tuple[int, Any]]] = WeakKeyDictionary()

    def get(self, tensor: Tensor, name: Hashable, compute: Callable[[], _Result]) -> _Result:
        """Returns ``compute()``, cached for this tensor under ``name``."""
        if type(tensor) is not Tensor or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return compute()
        results = self._results.setdefault(tensor.untyped_storage(), {})
        key = name, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        version = 0 if tensor.is_inference() else tensor._version
        if key not in results or results[key][0] != version:
            results[key] = version, compute()
        result: _Result = results[key][1]
        return result
