"""Sends ``F.rms_norm``, and so ``nn.RMSNorm``, and a script's hand-written RMSNorm layers to the kernel."""

from __future__ import annotations

import inspect
from functools import cache, partial, wraps
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels.stock import Stock
from autopatch.patches.fusing import layers, norms, recognition
from autopatch.patches.stock_torch import Replaced
from autopatch.patches.torch.kernels import calls

RULE, LAYERS_RULE = "kernels-torch.rms-norm", "kernels-torch.rms-norm-layers"
FEWEST_ON_CPU = 2**16  # elements of the input, below which the kernel's Python costs more than it saves
_REPLACED = Replaced("rms_norm")


def fused(original: Function) -> Function:
    return calls.for_the_script(original, partial(_kernel, original), RULE)


def _kernel(original: Function, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if reason := recognition.why_no_kernel(input, *[weight] * (weight is not None), replaces=_REPLACED):
        return Stock(reason)
    if reason := _why_no_gain(input, weight):
        return Stock(reason)
    width = input.shape[-1:]
    if not (input.dim() and isinstance(normalized_shape, tuple | list) and tuple(normalized_shape) == width):
        return Stock("it normalises more than the last dimension")
    if (weight is not None and weight.shape != width) or not isinstance(eps, int | float | None):
        return Stock("its weight or eps does not fit")
    dtype = input.dtype
    if dtype != torch.float32 and torch.is_autocast_enabled(input.device.type):
        # Whether autocast runs it in float32 depends on the device and on torch's release.
        dtype = original(input.new_empty(0, *width), width).dtype
    weight = input.new_ones(width) if weight is None else weight
    eps = _default_eps(dtype) if eps is None else eps
    return norms.normalise(input, weight, eps, dtype)


def _why_no_gain(x: Tensor, weight: Tensor | None) -> str:
    """Says why the kernel would be no faster. On a CPU, all that it gains is in backward."""
    if not x.is_cpu:
        return ""
    if not (torch.is_grad_enabled() and (x.requires_grad or (weight is not None and weight.requires_grad))):
        return "it needed no gradient, and torch's forward is as fast on a CPU"
    return "its input was too small to gain from it on a CPU" if x.numel() < FEWEST_ON_CPU else ""


@cache
def _default_eps(dtype: torch.dtype) -> float:
    """Returns torch's eps for this dtype: that of float32, or in older releases the dtype's own."""

    def measure(_trace: object) -> float:
        is_own = torch.rms_norm(torch.full((1,), 2**-8, dtype=dtype), (1,)).item() < 0.5
        return torch.finfo(dtype if is_own else torch.float32).eps

    return float(recognition.Verdicts[float]().get(dtype, None, measure))


def in_every_layer(original: Function) -> Function:
    """Wraps ``Module.register_parameter``, to meet each class of the script that may be RMSNorm as it is built."""

    @wraps(original)
    def register_parameter(self: nn.Module, name: str, param: Any) -> Any:
        if not torch.compiler.is_compiling() and type(param) is nn.Parameter and param.dim() == 1:
            _visit(type(self))
        return original(self, name, param)

    return register_parameter


def _visit(cls: type[nn.Module]) -> None:
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    forward = vars(owner)["forward"]
    if calls.is_other_packs_class(owner) or not inspect.isfunction(forward) or hasattr(forward, "_autopatch_kernels"):
        return
    # Only a guess, which spares other layers the cost of a wrapper. The recogniser decides.
    names = {name for method in vars(owner).values() if inspect.isfunction(method) for name in _names_in(method)}
    if "mean" in names and not forward.__closure__ and forward.__code__.co_argcount > 1:
        layers.wrap_method(owner, "forward", LAYERS_RULE, _wrap)


def _names_in(method: FunctionType) -> set[str]:
    """Returns the globals and attributes that a method names, itself or in the functions that it calls."""
    helpers = filter(inspect.isfunction, map(method.__globals__.get, method.__code__.co_names))
    return {name for function in (method, *helpers) for name in function.__code__.co_names}


def _wrap(original: Function) -> Function:
    _fused_forward = norms.fused(LAYERS_RULE, original, _why_no_gain)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return _fused_forward(*args, **kwargs)

    # TorchScript compiles the original's source, but looks up its names in the wrapper's globals.
    scriptable = FunctionType(forward.__code__, original.__globals__, closure=forward.__closure__)
    return layers.looking_like(original, scriptable, LAYERS_RULE)
