"""Recognises a hand-written RMSNorm layer, and sends it to the kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels.norm import rms_norm
from autopatch.kernels.stock import Stock
from autopatch.patches.fusing import layers, recognition
from autopatch.patches.fusing.tracing import NotStandard, Trace
from autopatch.patches.stock_torch import Replaced

_OPERATIONS = recognition.COMMON_OPERATIONS | {"mean", "square", "rsqrt", "sqrt", "rms_norm"}
_UPCAST_BY_AUTOCAST = ("pow", "square", "rsqrt", "rms_norm")
_REPLACED = Replaced("mean", "pow", "square", "rsqrt", "sqrt", "rms_norm")


class _Plan(NamedTuple):
    eps: float
    offset: int  # added to the weight
    dtype: torch.dtype
    depends_on_autocast: bool  # whether autocast may give the output another dtype


def only_parameter(layer: nn.Module) -> tuple[str, Tensor] | None:
    parameters = [(name, value) for name, value in layer._parameters.items() if value is not None]
    return parameters[0] if len(parameters) == 1 else None


def fused(rule: str, original: Function, why_no_gain: Callable[[Tensor, Tensor], str] | None = None) -> Function:
    """Wraps a layer's ``forward``, so that the kernel runs wherever that computes RMSNorm.

    ``why_no_gain`` gets the input and the weight, and may give a reason to leave the call alone.
    """
    verdicts = recognition.Verdicts[_Plan]()

    def kernel(layer: nn.Module, x: Any = None, /, *others: Any, **keywords: Any) -> Any:
        if any(other is not None for other in (*others, *keywords.values())):
            return Stock("it takes more than one input" if x is not None else "it is called with keywords")
        name = (only_parameter(layer) or ("weight",))[0]
        weight = getattr(layer, name, None)
        if weight is None:
            return Stock("it has no weight")
        if reason := recognition.why_no_kernel(x, weight, replaces=_REPLACED) or (
            why_no_gain and why_no_gain(x, weight)
        ):
            return Stock(reason)
        if x.shape[-1:] != weight.shape:
            return Stock("its weight is not as wide as its input")

        def recognise(trace: Trace) -> _Plan:
            trace.run(original, trace.layer(layer), trace.tensor("x"), *others, **keywords)
            return _recognise(trace, x, f"self.{name}", weight)

        plan = verdicts.get((type(layer), x.dim(), x.dtype, weight.dtype, len(others), *keywords), layer, recognise)
        if isinstance(plan, str):
            return Stock(plan)
        if plan.depends_on_autocast and torch.is_autocast_enabled(x.device.type):
            return Stock("autocast decides the dtype of its output")
        if plan.offset:  # in half precision, the sum would lose most of a small weight
            return rms_norm(x.float(), weight.float() + plan.offset, plan.eps).to(plan.dtype)
        return normalise(x, weight, plan.eps, plan.dtype)

    return layers.guarded(original, kernel, rule)


def normalise(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Runs the kernel on an input and a weight of any dtypes, and returns the result in ``dtype``."""
    if x.dtype != weight.dtype or x.dtype.itemsize < dtype.itemsize:
        return rms_norm(x.float(), weight.float(), eps).to(dtype)
    # In half precision the model's code saves a float32 copy for backward, so its caller may overwrite x.
    needs_copy = x.dtype != torch.float32 and torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return rms_norm(x.clone() if needs_copy else x, weight, eps).to(dtype)


def _recognise(trace: Trace, x: Tensor, name: str, weight: Tensor) -> _Plan:
    """Finds the eps and offset at which the trace agrees with RMSNorm on random inputs, or raises ``NotStandard``."""
    trace.require_only(_OPERATIONS)
    if others := set(trace.used_inputs) - {"x", name}:
        raise NotStandard(f"it uses {min(others)}")
    inputs = recognition.random_tensors(x=(*range(2, x.dim() + 1), len(weight)), **{name: weight.shape})
    constants = [part for node in trace.nodes("add", "rms_norm") for part in (*node.args, *node.kwargs.values())]

    def traced(given: dict[str, Tensor]) -> list[Tensor]:
        return [trace.evaluate(given)[None]]

    for eps in (constant for constant in constants if isinstance(constant, float) and constant > 0):
        for offset in (0, 1):

            def standard(given: dict[str, Tensor], eps: float = eps, offset: int = offset) -> list[Tensor]:
                return [F.rms_norm(given["x"], weight.shape, given[name] + offset, eps)]

            # At the second scale, eps is about half of mean(x**2) + eps, so a misplaced eps shows.
            if all(
                recognition.agree(traced, standard, {**inputs, "x": inputs["x"] * scale}) for scale in (3, eps**0.5)
            ):
                values = trace.evaluate({"x": inputs["x"].to(x.dtype), name: inputs[name].to(weight.dtype)})
                dtype = values[None].dtype
                in_half = any(values[node].dtype.itemsize < 4 for node in trace.nodes(*_UPCAST_BY_AUTOCAST))
                return _Plan(eps, offset, dtype, in_half and dtype.itemsize < 4)
    raise NotStandard(recognition.DIFFERS)
