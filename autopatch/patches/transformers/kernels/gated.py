"""Fuses SwiGLU, ``silu(gate) * up``, in a model's MLPs. The rest of such a layer runs as it was traced."""

from __future__ import annotations

import inspect
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, fx, nn

from autopatch.base.types import Function
from autopatch.kernels.stock import Stock
from autopatch.kernels.swiglu import swiglu, swiglu_of_halves
from autopatch.patches.fusing import layers, recognition
from autopatch.patches.fusing.tracing import NotStandard, Trace, operation
from autopatch.patches.stock_torch import Replaced

RULE = "kernels-transformers.swiglu"
_OPERATIONS = recognition.COMMON_OPERATIONS | {"call_child", "silu", "chunk", "split", "dropout", "clamp"}
_REPLACED = Replaced("silu", "__mul__")
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")


def in_every_model(post_init: Function) -> Function:
    def visit(layer: nn.Module) -> None:
        children = list(layer.children())
        if hasattr(type(layer), "_apply_gate"):  # stacked experts
            layers.wrap_method(type(layer), "_apply_gate", RULE, _wrap)
        elif sum(isinstance(child, nn.Linear) for child in children) in (2, 3):
            code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
            if code is None or code.co_argcount != 2:
                return
            has_activation = any(type(child).__module__ in _ACTIVATIONS for child in children)
            if has_activation or "silu" in code.co_names or any(value is F.silu for value in vars(layer).values()):
                layers.wrap_method(type(layer), "forward", RULE, _wrap)

    return layers.for_each_layer(post_init, RULE, visit)


def _wrap(original: Function) -> Function:
    verdicts = recognition.Verdicts[Trace]()

    def kernel(layer: nn.Module, x: Any = None, *others: Any, **keywords: Any) -> Any:
        if others or keywords:
            return Stock("it takes more than one input")
        if reason := recognition.why_no_kernel(x, replaces=_REPLACED):
            return Stock(reason)

        def recognise(trace: Trace) -> Trace:
            trace.run(original, trace.layer(layer), trace.tensor("x"))
            return _with_kernel(trace)

        trace = verdicts.get(type(layer), layer, recognise)
        return Stock(trace) if isinstance(trace, str) else trace.evaluate({"self": layer, "x": x})[None]

    return layers.guarded(original, kernel, RULE)


def _with_kernel(trace: Trace) -> Trace:
    """Replaces ``silu(gate) * up`` in the trace's graph by the fused kernel, or raises ``NotStandard``."""
    activations = [node for node in trace.nodes("silu") if [operation(user) for user in node.users] == ["mul"]]
    if len(activations) != 1 or activations[0].kwargs.get("inplace"):
        raise NotStandard("it has no gate with SiLU")
    trace.require_only(_OPERATIONS, slices_channels=True)
    if others := set(trace.used_inputs) - {"x", "self"}:
        raise NotStandard(f"it uses {min(others)}")
    activation = activations[0]
    (product,) = activation.users
    factors = [factor for factor in product.args if factor is not activation]
    if len(factors) != 1 or not isinstance(factors[0], fx.Node) or product.kwargs:
        raise NotStandard("it has no gate with SiLU")

    gate, up = cast(fx.Node, activation.args[0]), factors[0]
    gate_up = _chunked_from(gate, up)
    product.op = "call_function"
    product.target, product.args = (_swiglu_of_two, (gate, up)) if gate_up is None else (_swiglu_of_halves, (gate_up,))
    trace.graph.erase_node(activation)
    return trace


def _chunked_from(gate: fx.Node, up: fx.Node) -> fx.Node | None:
    """Returns the node ``x`` if ``gate, up = x.chunk(2, -1)``, or else None."""
    if (operation(gate), operation(up)) != ("getitem", "getitem"):
        return None
    halves: Any = gate.args[0]
    is_in_order = gate.args == (halves, 0) and up.args == (halves, 1) and operation(halves) == "chunk"
    return halves.args[0] if is_in_order and (*halves.args[1:], *halves.kwargs.values()) == (2, -1) else None


def _swiglu_of_two(gate: Tensor, up: Tensor) -> Tensor:
    if recognition.why_no_kernel(gate, up) or (gate.shape, gate.dtype) != (up.shape, up.dtype):
        return F.silu(gate) * up
    return swiglu(gate, up)


def _swiglu_of_halves(gate_up: Tensor) -> Tensor:
    if recognition.why_no_kernel(gate_up) or gate_up.size(-1) % 2:
        return _swiglu_of_two(*gate_up.chunk(2, -1))
    return swiglu_of_halves(gate_up)
