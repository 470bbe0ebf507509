"""Finds RMSNorm among a model's layers, and sends it to the kernel."""

from __future__ import annotations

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

RULE = "kernels-transformers.rms-norm"
_OPERATIONS = recognition.COMMON_OPERATIONS | {"mean", "square", "rsqrt", "sqrt", "rms_norm"}
_REPLACED = Replaced("mean", "pow", "square", "rsqrt", "sqrt", "rms_norm")


class _Plan(NamedTuple):
    eps: float
    offset: int  # added to the weight
    dtype: torch.dtype


def in_every_model(post_init: Function) -> Function:
    def visit(layer: nn.Module) -> None:
        if (weight := _only_parameter(layer)) is not None and weight[1].dim() == 1 and not layer._modules:
            layers.wrap_method(type(layer), "forward", RULE, _wrap)

    return layers.for_each_layer(post_init, RULE, visit)


def _only_parameter(layer: nn.Module) -> tuple[str, Tensor] | None:
    parameters = [(name, value) for name, value in layer._parameters.items() if value is not None]
    return parameters[0] if len(parameters) == 1 else None


def _wrap(original: Function) -> Function:
    verdicts = recognition.Verdicts[_Plan]()

    def kernel(layer: nn.Module, x: Any = None, *others: Any, **keywords: Any) -> Any:
        if any(other is not None for other in (*others, *keywords.values())):
            return Stock("it takes more than one input")
        name = (_only_parameter(layer) or ("weight",))[0]
        weight = getattr(layer, name, None)
        if weight is None:
            return Stock("it has no weight")
        if reason := recognition.why_no_kernel(x, weight, replaces=_REPLACED):
            return Stock(reason)
        if x.shape[-1:] != weight.shape:
            return Stock("its weight is not as wide as its input")

        def recognise(trace: Trace) -> _Plan:
            trace.run(original, trace.layer(layer), trace.tensor("x"), *others, **keywords)
            return _recognise(trace, x, f"self.{name}", weight)

        plan = verdicts.get((type(layer), x.dim(), x.dtype, weight.dtype, len(others), *keywords), layer, recognise)
        if isinstance(plan, str):
            return Stock(plan)
        if plan.offset:  # in half precision, the sum would lose most of a small weight
            return rms_norm(x.float(), weight.float() + plan.offset, plan.eps).to(plan.dtype)
        if x.dtype == weight.dtype:
            # In half precision the model's code saves a float32 copy for backward, so its caller may overwrite x.
            needs_copy = (
                x.dtype != torch.float32 and torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
            )
            return rms_norm(x.clone() if needs_copy else x, weight, plan.eps).to(plan.dtype)
        return rms_norm(x.float(), weight.float(), plan.eps).to(plan.dtype)

    return layers.guarded(original, kernel, RULE)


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
                dtype = traced({"x": inputs["x"].to(x.dtype), name: inputs[name].to(weight.dtype)})[0].dtype
                return _Plan(eps, offset, dtype)
    raise NotStandard(recognition.DIFFERS)
