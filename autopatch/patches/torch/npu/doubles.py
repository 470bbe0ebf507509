"""Keeps float64 on an NPU. torch_npu turns a cast to it into a cast to float32, unless the call also names a device."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches.torch import callers

# These modules cast to float64 where float32 will do, to print a tensor for example.
_FLOAT32_SUFFICES = ("torch._tensor_str", "torch_npu.")


def _asks_only_for_float64(arguments: tuple[Any, ...]) -> bool:
    dtypes = [value.dtype if isinstance(value, Tensor) else value for value in arguments]
    names_device = any(isinstance(value, (str, torch.device)) for value in arguments)
    return not names_device and any(dtype is torch.float64 or dtype is float for dtype in dtypes)


def keep_float64(original: Function) -> Function:
    """Wraps ``double``, ``to``, ``type`` or ``type_as`` so that a cast to float64 on an NPU gives float64."""
    always = original.__name__ == "double"

    @wraps(original)
    def cast(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_wanted = (always or _asks_only_for_float64((*args, *kwargs.values()))) and self.device.type == "npu"
        if is_wanted and not callers.calling_module().startswith(_FLOAT32_SUFFICES):
            self = self.to(self.device, torch.float64)
        return original(self, *args, **kwargs)

    return cast
