"""Recognises a model's own ``eager`` attention function as standard attention."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from autopatch.base.types import Function
from autopatch.kernels.attention import AttentionOptions
from autopatch.kernels.attention.blocks import by_formula
from autopatch.patches.fusing import recognition
from autopatch.patches.fusing.tracing import PLAIN, NotStandard, Opaque, Trace, operation

_OPERATIONS = recognition.COMMON_OPERATIONS | {
    "matmul", "softmax", "dropout", "cat", "max", "values", "repeat_interleave",
}  # fmt: skip
_QUERIES, _KEYS = 5, 7  # the lengths in the numerical check


class Plan(NamedTuple):
    """The kernel's arguments that reproduce one eager attention function."""

    scale: float
    dropout: float
    sinks: str | None  # where the attention sinks are: a keyword of the call, or "self.<attribute>"
    weights_dtype: torch.dtype | None  # None if the function returns no weights
    softcap: float = 0.0

    def find_sinks(self, layer: nn.Module, keywords: dict[str, Any]) -> Any:
        if self.sinks is None:
            return None
        return getattr(layer, self.sinks[5:], None) if self.sinks.startswith("self.") else keywords[self.sinks]


class Recogniser:
    """Traces and checks one eager attention function, once for each way in which it is called."""

    def __init__(self, function: Function, *, takes_softcap: bool = False) -> None:
        self._function, self._takes_softcap = function, takes_softcap
        self._named = set(inspect.signature(function).parameters)
        self._verdicts = recognition.Verdicts[Plan]()

    def plan(self, layer: nn.Module, tensors: dict[str, Any], keywords: dict[str, Any]) -> Plan | str:
        """Returns the plan for this call, or the reason that it is not standard attention.

        ``tensors`` holds the query, key and value, each [batch, heads, seq, head_dim], and the mask, in that order.
        """
        kinds = {name: self._kind(name, value) for name, value in keywords.items()}
        query, key, value, mask = tensors.values()
        sizes = (query.size(1), key.size(1), query.size(3), value.size(3), query.dtype, _spare_keys(mask, key))

        def recognise(trace: Trace) -> Plan:
            given = {
                name: trace.tensor(name) if kind is Tensor else Opaque(name) if kind is Opaque else kind
                for name, kind in kinds.items()
            }
            inputs = [None if tensor is None else trace.tensor(name) for name, tensor in tensors.items()]
            trace.run(self._function, trace.layer(layer), *inputs, **given)
            return _recognise(trace, layer, tensors, keywords, self._takes_softcap)

        return self._verdicts.get((sizes, *kinds.items()), layer, recognise)

    def _kind(self, name: str, value: Any) -> Any:
        """Returns how a keyword argument is traced: as its constant value, as a ``Tensor`` or as ``Opaque``."""
        # An int that only **kwargs takes may be a token count, which would need a new trace for each batch.
        if isinstance(value, PLAIN) and (type(value) is not int or name in self._named):
            return value
        return Tensor if isinstance(value, Tensor) else Opaque


def _spare_keys(mask: Tensor | None, key: Tensor) -> int | None:
    """Returns 1 if the mask has more columns than there are keys, 0 if not, and None without a mask."""
    return None if mask is None else int(mask.size(3) > key.size(2))


def _recognise(
    trace: Trace, layer: nn.Module, tensors: dict[str, Any], keywords: dict[str, Any], takes_softcap: bool
) -> Plan:
    """Finds the scale at which the trace agrees with standard attention on random inputs, or raises ``NotStandard``."""
    others = [name for name in trace.used_inputs if name not in tensors]
    is_capped = takes_softcap and bool(trace.nodes("tanh"))
    allowed = _OPERATIONS | {"tanh"} if is_capped else _OPERATIONS
    trace.require_only(allowed | {"logsumexp", "sigmoid"} if others else allowed)  # a way to write sinks
    query, key, value, mask = tensors.values()
    num_heads, head_dim = query.size(1), query.size(3)
    inputs = recognition.random_tensors(
        query=(2, num_heads, _QUERIES, head_dim), key=(2, key.size(1), _KEYS, head_dim), sinks=(num_heads,),
        value=(2, key.size(1), _KEYS, value.size(3)), mask=(2, 1, _QUERIES, _KEYS),
    )  # fmt: skip
    attn_mask, sinks = inputs.pop("mask") > 0.5, inputs.pop("sinks")
    attn_mask[..., 0] = False
    if not is_capped:  # with a cap, the caller must not let the kernel take one
        attn_mask[0, 0, 0] = True  # a query that sees no key
    lowest = torch.zeros(attn_mask.shape, dtype=torch.float32).masked_fill(attn_mask, torch.finfo(torch.float32).min)
    additive = {"mask": nn.functional.pad(lowest, (0, _spare_keys(mask, key) or 0))}

    plan = Plan(1.0, _dropout(trace), others[0] if others else None, None)
    if plan.sinks is not None:
        if len(others) > 1 or getattr(plan.find_sinks(layer, keywords), "shape", None) != (num_heads,):
            raise NotStandard(f"it uses {' and '.join(others)}")
        inputs[plan.sinks] = sinks
    without_dropout = dict.fromkeys(trace.nodes("dropout"), lambda weights, *_args, **_kwargs: weights)

    def traced(given: dict[str, Tensor]) -> Any:
        return trace.evaluate({**given, **additive}, without_dropout)[None]

    numbers = [number for number in (*keywords.values(), *trace.attributes.values()) if isinstance(number, float)]
    scales = dict.fromkeys([*(number for number in numbers if number > 0), head_dim**-0.5, 1.0])
    for scale, cap in itertools.product(scales, scales if is_capped else [0.0]):

        def standard(given: dict[str, Tensor], scale: float = scale, cap: float = cap) -> list[Tensor]:
            parts = given["query"], given["key"], given["value"]
            options = AttentionOptions(
                scale, attn_mask=None if mask is None else attn_mask, sinks=given.get(plan.sinks or ""), softcap=cap
            )
            return [with_blank_rows_as_eager(by_formula(*parts, options), *parts, options).transpose(1, 2)]

        scaled = {**inputs, "query": inputs["query"] * (max(2, cap / 8) / scale / head_dim**0.5)}  # so that a cap shows
        if recognition.agree(lambda given: traced(given)[:1], standard, scaled):
            typed = {name: tensor.to(query.dtype) for name, tensor in {**inputs, **additive}.items()}
            output, weights = trace.evaluate(typed, without_dropout)[None]
            if output.dtype == query.dtype and (weights is None or weights.shape == (2, num_heads, _QUERIES, _KEYS)):
                return plan._replace(scale=scale, softcap=cap, weights_dtype=None if weights is None else weights.dtype)
    raise NotStandard(recognition.DIFFERS)


def _dropout(trace: Trace) -> float:
    """Returns the dropout probability, which must apply between the softmax and the matmul with the values.

    The numerical check runs without dropout, so its position is checked in the graph.
    """
    active: list[Any] = [node for node in trace.nodes("dropout") if node.kwargs["training"] and node.kwargs["p"]]
    if not active:
        return 0.0
    source = active[0].args[0]
    while operation(source) in ("to", "type", "type_as", "getitem"):
        source = source.args[0]
    feeds_product = any(active[0] in _with_casts(node.args[0]) for node in trace.nodes("matmul"))
    if len(active) > 1 or operation(source) != "softmax" or not feeds_product:
        raise NotStandard("its dropout is not on the weights")
    return float(active[0].kwargs["p"])


def _with_casts(node: Any) -> list[fx.Node]:
    """Returns the node, and each node before it from which only casts lead to it."""
    return [node, *_with_casts(node.args[0])] if operation(node) in ("to", "type", "type_as") else [node]


def with_blank_rows_as_eager(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """Gives fully masked queries the output and the gradients that eager attention gives them.

    An additive mask is finite, so such a query attends evenly to all keys, and still passes on a gradient. That
    matters: with left padding, it predicts the first real token. The tensors are [batch, heads, seq, head_dim].
    """
    blank = blank_rows(options, query.size(2), key.size(2))
    return output if blank is None else attending_evenly(blank, output, query, key, value, options.scale)


def blank_rows(options: AttentionOptions, q_len: int, kv_len: int) -> Tensor | None:
    """Returns a mask of the queries that see neither a key nor a sink, or None if there are none."""
    if options.sinks is not None or options.attn_mask is None:
        return None
    shared = {} if options.shared is None else options.shared
    if "blank rows" not in shared:
        rows = options.blank_rows(q_len, kv_len)
        shared["blank rows"] = rows if rows is not None and rows.any() else None
    blank: Tensor | None = shared["blank rows"]
    return blank


def attending_evenly(
    blank: Tensor,
    output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    over_all_keys: Callable[[Tensor], Tensor] = lambda mean: mean,
) -> Tensor:
    """Replaces the ``blank`` rows of the output. For a shard of the keys, ``over_all_keys`` completes each mean."""
    mean = over_all_keys(value.mean(2, keepdim=True))
    uniform = mean.expand(-1, -1, query.size(1) // key.size(1) * query.size(2), -1)
    if torch.is_grad_enabled():
        with torch.autocast(query.device.type, enabled=False):
            covariance = over_all_keys(key.float().mT @ (value - mean).detach().float() * (scale / key.size(2)))
            slope = query.reshape(*uniform.shape[:3], -1).float() @ covariance
        uniform = uniform + (slope - slope.detach())
    return torch.where(blank, uniform.reshape(output.shape).to(output.dtype), output)
