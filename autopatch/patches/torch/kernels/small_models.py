"""Takes the kernels for products out of the dispatcher while a process runs only a tiny float32 model.

They decline each of its products, but to ask them costs some 4% of its step. Once they are out, no product reaches us.
So they return at the signs of other work: autocast, a large or converted model, or such an attention or convolution.
"""

from __future__ import annotations

from functools import wraps
from itertools import count
from typing import Any

import torch
from torch import Tensor

from autopatch.base.compiling import at_trace_time
from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch.kernels import dispatch

_PRODUCTS = ("mm", "addmm", "bmm")
_HALVES = (torch.bfloat16, torch.float16)
_MAX_ELEMENTS, _CALLS = 1 << 16, 256
_HOOK = "kernels-cpu.small-models"


def step_aside(original: Function) -> Function:
    """Wraps ``Module._apply``, which converts a model, and starts to watch parameters and the operators' calls."""
    calls = count(1)

    def note_call(_name: str, args: tuple[Any, ...], is_taken: bool) -> None:
        if is_taken or not all(map(_is_tiny, args[:3])):
            stay()
        elif next(calls) == _CALLS:
            dispatch.pause(_PRODUCTS)

    @wraps(original)
    def _apply(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        module = original(self, *args, **kwargs)
        _note_parameters(*self._parameters.values())
        return module

    context.assign_entry(dispatch.observers, _HOOK, note_call)
    context.assign_entry(torch.nn.modules.module._global_parameter_registration_hooks, _HOOK, _note_parameters)  # type: ignore[arg-type]
    return _apply


def _note_parameters(*values: Any) -> None:
    if not torch.compiler.is_compiling() and _HOOK in dispatch.observers:
        with torch._C.DisableTorchFunction():
            if not all(map(_is_tiny, values)):
                stay()


def _is_tiny(value: Any) -> bool:
    return not isinstance(value, Tensor) or (value.dtype not in _HALVES and value.numel() <= _MAX_ELEMENTS)


@at_trace_time
def stay() -> None:
    """Keeps the kernels in the dispatcher from now on."""
    if dispatch.observers.pop(_HOOK, None):
        dispatch.resume()
