"""Finds the rotary embedding among the functions that a model's layers call."""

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
from autopatch.patches.stock_torch import Replaced
from autopatch.patches.transformers.fusing import layers, recognition
from autopatch.patches.transformers.fusing.tracing import PLAIN, Opaque, Trace, Unlike

RULE = "kernels-transformers.rotary"
_OPERATIONS = recognition.COMMON_OPERATIONS | {"cat", "concat", "stack", "chunk", "unbind", "repeat_interleave"}
_REPLACED = Replaced("cat", "stack", "__mul__", "__add__")


class _Form(NamedTuple):
    """One of the ways in which models write the same rotation."""

    heads_axis: int | None  # the dimension that the tables lack
    pairs: str  # "halves", "neighbours", or "regrouped": neighbours in the input and halves in the output
    tables: str  # an angle for each "channel", for each "pair", or for each pair in the "first half" of the table

    def table(self, table: Tensor) -> Tensor:
        table = table if self.heads_axis is None else table.unsqueeze(self.heads_axis)
        if self.tables == "channel":
            return table
        table = table if self.tables == "pair" else table[..., : table.size(-1) // 2]
        return torch.stack([table, table], -1 if self.pairs == "neighbours" else -2).flatten(-2)

    def apply(self, rotate: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if (width := cos.size(-1)) < x.size(-1):
            turned, kept = x.split([width, x.size(-1) - width], -1)
            return torch.cat([self.apply(rotate, turned, cos, sin), kept], -1)
        if self.pairs == "regrouped":
            x = rotary.regrouped(x)
        return rotate(x, cos, sin, interleaved=self.pairs == "neighbours")


class _Plan(NamedTuple):
    form: _Form
    precision: torch.dtype
    outputs: list[tuple[str, torch.dtype, bool]]  # each one's input, its dtype, and whether it is contiguous
    is_sequence: bool


def in_every_model(post_init: Function) -> Function:
    seen: WeakSet[type] = WeakSet()

    def visit(layer: nn.Module) -> None:
        if type(layer) not in seen:
            seen.add(type(layer))
            visit_class(layer)
        # Some releases keep the function on each layer too, and pickle wants the one that its name now gives.
        if inspect.isfunction(kept := vars(layer).get("rotary_fn")):
            current = getattr(sys.modules.get(kept.__module__), kept.__name__, None)
            if getattr(current, "__wrapped__", None) is kept:
                vars(layer)["rotary_fn"] = current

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
            return Stock("it was not given its tables")

        def recognise(trace: Trace) -> _Plan:
            stand_ins = {name: trace.tensor(name) for name in tensors} | {name: Opaque(name) for name in unused}
            trace.run(original, **{**given, **stand_ins})
            return _recognise(trace, tensors)

        kinds = {name: (tensor.dim(), tensor.shape[-1:], tensor.dtype) for name, tensor in tensors.items()}
        plan = verdicts.get(tuple({**given, **kinds, **dict.fromkeys(unused, Opaque)}.items()), None, recognise)
        return Stock(plan) if isinstance(plan, str) else _run(plan, tensors)

    return layers.guarded(original, kernel, RULE, f"{original.__module__.rpartition('.')[2]}.{original.__name__}")


def _run(plan: _Plan, tensors: dict[str, Tensor]) -> Any:
    cos, sin = (plan.form.table(tensors[name].to(plan.precision)) for name in ("cos", "sin"))
    for name, _, _ in plan.outputs:
        sizes = zip(cos.shape[:3], tensors[name].shape, strict=False)
        if cos.shape != sin.shape or any(size not in (1, full) for size, full in sizes):
            return Stock("its tables do not match its input")
    rotate = partial(rotary.rotate, bound=rotary.bound_of(tensors["cos"], tensors["sin"]))
    outputs = []
    for name, dtype, is_contiguous in plan.outputs:
        output = plan.form.apply(rotate, tensors[name].to(plan.precision), cos, sin).to(dtype)
        outputs.append(output.contiguous() if is_contiguous else output)
    return tuple(outputs) if plan.is_sequence else outputs[0]


def _recognise(trace: Trace, tensors: dict[str, Tensor]) -> _Plan:
    trace.require_only(_OPERATIONS, slices_channels=True)
    turned = [name for name in tensors if name not in ("cos", "sin")]
    if any(tensors[name].dim() != 4 for name in turned) or tensors["cos"].dim() not in (3, 4):
        raise Unlike("its input has not 4 dimensions, or its tables not 3 or 4")
    # As many heads as tokens, so that either may come first.
    inputs = recognition.random_tensors(
        **{name: (2, *[5] * (tensor.dim() - 2), tensor.size(-1)) for name, tensor in tensors.items()}
    )
    inputs.update({name: inputs[name].transpose(1, 2) for name in turned})
    values = trace.evaluate({name: inputs[name].to(tensor.dtype) for name, tensor in tensors.items()})
    is_sequence = not isinstance(values[None], Tensor)

    def traced(given: dict[str, Tensor]) -> Any:
        result = trace.evaluate(given)[None]
        return result if is_sequence else [result]

    axes = (1, 2) if tensors["cos"].dim() == 3 else (None,)
    for parts in product(axes, ("halves", "neighbours", "regrouped"), ("channel", "pair", "first half")):
        form = _Form(*parts)
        width = form.table(inputs["cos"]).size(-1)

        def standard(given: dict[str, Tensor], form: _Form = form) -> list[Tensor]:
            cos, sin = form.table(given["cos"]), form.table(given["sin"])
            return [form.apply(rotary.by_formula, given[name], cos, sin) for name in turned]

        fits = width % 2 == 0 and all(0 < width <= inputs[name].size(-1) for name in turned)
        if fits and recognition.agree(traced, standard, inputs):
            dtypes = {value.dtype for value in values.values() if isinstance(value, Tensor)}
            results = zip(turned, values[None] if is_sequence else [values[None]], strict=True)
            outputs = [(name, result.dtype, result.is_contiguous()) for name, result in results]
            return _Plan(form, dtypes.pop() if len(dtypes) == 1 else torch.float32, outputs, is_sequence)
    raise Unlike(recognition.DIFFERS)
