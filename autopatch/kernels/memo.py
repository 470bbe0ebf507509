"""Keeps what was read from a tensor's values, since each reading is a host sync."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_Result = TypeVar("_Result")


class TensorMemo:
    """Results by tensor. Equal views of one storage share them, and they are freed with that storage.

    An in-place operator makes a result stale, and that is seen. A write by a collective or through NumPy is not,
    so a memo for masks must not outlive the forward pass that it serves.
    """

    def __init__(self) -> None:
        self._results: WeakKeyDictionary[Any, dict[Hashable, tuple[int, Any]]] = WeakKeyDictionary()

    def get(self, tensor: Tensor, question: Hashable, compute: Callable[[], _Result]) -> _Result:
        """The result of ``compute``, which is called once for each ``question`` about this tensor."""
        if type(tensor) is not Tensor or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return compute()
        results = self._results.setdefault(tensor.untyped_storage(), {})
        key = question, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        version = 0 if tensor.is_inference() else tensor._version
        if key not in results or results[key][0] != version:
            results[key] = version, compute()
        result: _Result = results[key][1]
        return result
