"""Finds the rotary embedding (RoPE) among the functions that a model's layers call, and sends it to the kernel.

The "tables" are the function's ``cos`` and ``sin`` arguments.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels import rotary
from autopatch.kernels.stock import Stock
from autopatch.patches import context
from autopatch.patches.fusing import layers, recognition
from autopatch.patches.fusing.tracing import PLAIN, NotStandard, Opaque, Trace
from autopatch.patches.stock_torch import Replaced

RULE = "kernels-transformers.rotary"
_OPERATIONS = recognition.COMMON_OPERATIONS | {"cat", "concat", "stack", "chunk", "unbind", "repeat_interleave"}
_REPLACED = Replaced("cat", "stack", "__mul__", "__add__")


class _Variant(NamedTuple):
    """One of the ways in which models write the same rotation."""

    heads_axis: int | None  # where the tables need a dimension for the heads; None if they have one
    pairs: str  # "halves", "neighbours", or "regrouped": neighbours in the input and halves in the output
    tables: str  # an angle for each "channel", for each "pair", or for each pair in the "first half" of the table

    def table(self, table: Tensor) -> Tensor:
        """Returns ``cos`` or ``sin`` as the kernel takes it: 4-D, with an entry for each rotated channel."""
        table = table if self.heads_axis is None else table.unsqueeze(self.heads_axis)
        if self.tables == "channel":
            return table
        table = table if self.tables == "pair" else table[..., : table.size(-1) // 2]
        return torch.stack([table, table], -1 if self.pairs == "neighbours" else -2).flatten(-2)

    def apply(self, rotate: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotates as many of the first channels of ``x`` as the tables have, and keeps the others."""
        if (rotary_dim := cos.size(-1)) < x.size(-1):
            rotated, kept = x.split([rotary_dim, x.size(-1) - rotary_dim], -1)
            return torch.cat([self.apply(rotate, rotated, cos, sin), kept], -1)
        if self.pairs == "regrouped":
            x = rotary.deinterleave(x)
        return rotate(x, cos, sin, interleaved=self.pairs == "neighbours")


class _Plan(NamedTuple):
    """How the kernel reproduces one rotary function."""

    variant: _Variant
    precision: torch.dtype
    outputs: list[tuple[str, torch.dtype, bool]]  # each one's input, its dtype, and whether it is contiguous
    is_sequence: bool  # whether the function returns several tensors


def in_every_model(post_init: Function) -> Function:
    seen: WeakSet[type] = WeakSet()

    def visit(layer: nn.Module) -> None:
        if type(layer) not in seen:
            seen.add(type(layer))
            visit_class(layer)
        # Some releases keep the function on each layer too. pickle needs that to be the object that has its name.
        for holder in (vars(layer), vars(layer).get("_hidden_kernels", {})):
            for key, kept in holder.items():
                if inspect.isfunction(kept):
                    current = getattr(sys.modules.get(kept.__module__), kept.__name__, None)
                    if getattr(current, "__wrapped__", None) is kept and not layers.lacks(current, RULE):
                        holder[key] = current

    def visit_class(layer: nn.Module) -> None:
        bases = [base for base in type(layer).__mro__ if not base.__module__.startswith("torch.")]
        methods = [
            inspect.unwrap(value) for base in bases for value in vars(base).values() if inspect.isfunction(value)
        ]
        for method in filter(inspect.isfunction, methods):
            for name in method.__code__.co_names:
                _wrap_global(method.__globals__, name)

    return layers.for_each_layer(post_init, RULE, visit)


def _wrap_global(names: dict[str, Any], name: str) -> None:
    """Wraps the global of this name if it is a function with ``cos`` and ``sin`` parameters."""

    def is_candidate(function: Any) -> bool:
        return layers.lacks(function, RULE) and {"cos", "sin"} <= inspect.signature(function).parameters.keys()

    value = names.get(name)
    if is_candidate(value):
        context.assign_entry(names, name, _wrap(names[name]))
    elif isinstance(value, nn.Module):
        # The kernels package hides the function in a layer, which calls it unless the user has chosen a hub kernel.
        for cell in getattr(type(value).forward, "__closure__", None) or ():
            if is_candidate(cell.cell_contents):
                context.assign_cell(cell, _wrap(cell.cell_contents))


def _wrap(original: Function) -> Function:
    verdicts = recognition.Verdicts[_Plan]()
    names = list(inspect.signature(original).parameters)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        # Some models pass the positions too, which the function must then leave unused.
        unused = [name for name, value in given.items() if isinstance(value, Tensor) and value.dtype == torch.int64]
        tensors = {name: value for name, value in given.items() if not isinstance(value, PLAIN) and name not in unused}
        if reason := recognition.why_no_kernel(*tensors.values(), replaces=_REPLACED):
            return Stock(reason)
        if len(given) != len(args) + len(kwargs) or not {"cos", "sin"} < tensors.keys():
            return Stock("it was not given cos, sin and an input")

        def recognise(trace: Trace) -> _Plan:
            proxies = {name: trace.tensor(name) for name in tensors} | {name: Opaque(name) for name in unused}
            trace.run(original, **{**given, **proxies})
            return _recognise(trace, tensors)

        kinds = {name: (tensor.dim(), tensor.shape[-1:], tensor.dtype) for name, tensor in tensors.items()}
        plan = verdicts.get(tuple({**given, **kinds, **dict.fromkeys(unused, Opaque)}.items()), None, recognise)
        return Stock(plan) if isinstance(plan, str) else _run(plan, tensors)

    return layers.guarded(original, kernel, RULE, f"{original.__module__.rpartition('.')[2]}.{original.__name__}")


def _run(plan: _Plan, tensors: dict[str, Tensor]) -> Any:
    cos, sin = (plan.variant.table(tensors[name].to(plan.precision)) for name in ("cos", "sin"))
    for name, _, _ in plan.outputs:
        sizes = zip(cos.shape[:3], tensors[name].shape, strict=False)
        if cos.shape != sin.shape or any(size not in (1, full) for size, full in sizes):
            return Stock("its cos and sin do not match its input")
    rotate = partial(rotary.rotate, bound=rotary.bound_of(tensors["cos"], tensors["sin"]))
    outputs = []
    for name, dtype, is_contiguous in plan.outputs:
        output = plan.variant.apply(rotate, tensors[name].to(plan.precision), cos, sin).to(dtype)
        outputs.append(output.contiguous() if is_contiguous else output)
    return tuple(outputs) if plan.is_sequence else outputs[0]


def _recognise(trace: Trace, tensors: dict[str, Tensor]) -> _Plan:
    """Finds the variant that agrees with the trace on random inputs, or raises ``NotStandard``."""
    trace.require_only(_OPERATIONS, slices_channels=True)
    rotated = [name for name in tensors if name not in ("cos", "sin")]
    if any(tensors[name].dim() != 4 for name in rotated) or tensors["cos"].dim() not in (3, 4):
        raise NotStandard("its input is not 4-D, or its cos and sin are not 3-D or 4-D")
    # As many heads as tokens, so that either may come first.
    inputs = recognition.random_tensors(
        **{name: (2, *[5] * (tensor.dim() - 2), tensor.size(-1)) for name, tensor in tensors.items()}
    )
    inputs.update({name: inputs[name].transpose(1, 2) for name in rotated})
    values = trace.evaluate({name: inputs[name].to(tensor.dtype) for name, tensor in tensors.items()})
    is_sequence = not isinstance(values[None], Tensor)

    def traced(given: dict[str, Tensor]) -> Any:
        result = trace.evaluate(given)[None]
        return result if is_sequence else [result]

    axes = (1, 2) if tensors["cos"].dim() == 3 else (None,)
    for parts in product(axes, ("halves", "neighbours", "regrouped"), ("channel", "pair", "first half")):
        variant = _Variant(*parts)
        rotary_dim = variant.table(inputs["cos"]).size(-1)

        def standard(given: dict[str, Tensor], variant: _Variant = variant) -> list[Tensor]:
            cos, sin = variant.table(given["cos"]), variant.table(given["sin"])
            return [variant.apply(rotary.by_formula, given[name], cos, sin) for name in rotated]

        fits = rotary_dim % 2 == 0 and all(0 < rotary_dim <= inputs[name].size(-1) for name in rotated)
        if fits and recognition.agree(traced, standard, inputs):
            dtypes = {value.dtype for value in values.values() if isinstance(value, Tensor)}
            results = zip(rotated, values[None] if is_sequence else [values[None]], strict=True)
            outputs = [(name, result.dtype, result.is_contiguous()) for name, result in results]
            return _Plan(variant, dtypes.pop() if len(dtypes) == 1 else torch.float32, outputs, is_sequence)
    raise NotStandard(recognition.DIFFERS)
