"""Finds the saved tensors that can be rebuilt from other saved tensors without a matrix product.

The autograd graph says which operator made each tensor, and holds most of that operator's inputs. So the outputs of
norms, activations, elementwise products and casts need not be kept, whichever model they are in.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopatch.kernels import checksums, norm
from autopatch.kernels.memory.graph import Graph, Node, Slot, base_of, has_memory, is_plain, is_weight
from autopatch.kernels.memory.seals import Seal
from autopatch.kernels.memory.values import Kept, Rebuilt, Value

Edge = tuple[Node, int]  # a node, and which of its operator's outputs is meant
_aten = torch.ops.aten
_MAX_DEPTH = 12  # of operators behind a saved tensor

# For each view, a function from its node and the number of its output to the function that makes that view.
_VIEWS: dict[str, Callable[[Node, int], Callable[[Tensor], Tensor]]] = {
    "TBackward0": lambda _node, _output: torch.t,
    "TransposeBackward0": lambda node, _output: partial(
        torch.transpose, dim0=_signed(node._saved_dim0), dim1=_signed(node._saved_dim1)
    ),
    "SelectBackward0": lambda node, _output: partial(
        torch.select, dim=_signed(node._saved_dim), index=_signed(node._saved_index)
    ),
    "SplitBackward0": lambda node, output: partial(_piece, node._saved_split_size, _signed(node._saved_dim), output),
    # ZeRO-3 passes each module's input and output through these.
    **dict.fromkeys(
        ("PreBackwardFunctionForModuleBackward", "PostBackwardFunctionModuleBackward"),
        lambda _node, _output: Tensor.detach,
    ),
    **dict.fromkeys(
        ("ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0"),
        lambda node, _output: partial(torch.reshape, shape=node._input_metadata[0].shape),
    ),
}


class Facts(NamedTuple):
    """What a layer's autograd graph does not record."""

    eps: float | None = None  # of all its norms
    gate_offset: float | None = None  # the number that is added to the second half of a gated activation's input
    # By the name of its node, each custom autograd Function whose output is this function of its saved tensors.
    formulas: Mapping[str, Callable[..., Tensor]] = {}


def find(graph: Graph, facts: Facts) -> list[tuple[Slot, Value | None]]:
    """Returns each slot of the graph, with a recipe for its tensor if there is one.

    The graph does not show a write through ``.data``, so the caller must confirm each new recipe with ``is_exact``.
    """
    finder = _Finder(graph, facts)
    return [(slot, finder.recipe_for(slot.tensor)) for slots in graph.values() for slot in slots.values()]


def is_exact(value: Value, tensor: Tensor) -> bool | None:
    """Says whether a recipe gives this tensor bit for bit. It is None if NaNs leave that open."""
    try:
        rebuilt = value.peek()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    if (rebuilt.dtype, rebuilt.device) != (tensor.dtype, tensor.device):
        return False
    with torch.no_grad():
        return torch.equal(rebuilt, tensor) or (None if tensor.isnan().any() else False)


class _Finder:
    def __init__(self, graph: Graph, facts: Facts) -> None:
        self._graph, self._facts, self._depth = graph, facts, 0
        self._values: dict[Edge, Value | None] = {}
        bases = (base_of(slot.tensor) for slots in graph.values() for slot in slots.values())
        self._saved = {(base.grad_fn, base.output_nr): base for base in bases if base.grad_fn and is_plain(base)}

    def recipe_for(self, tensor: Tensor) -> Value | None:
        base = base_of(tensor)
        if base.grad_fn not in self._graph or base.dim() < 2 or base.dtype != tensor.dtype or not has_memory(tensor):
            return None
        value = self._at((base.grad_fn, base.output_nr))
        if value is None or not value.does_work:
            return None
        if base is tensor:
            return value
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return Rebuilt("view", lambda whole: whole.as_strided(*layout), value, is_view=True)

    def _at(self, edge: Edge) -> Value | None:
        """Returns the value of an operator's output, or None if it is neither saved nor has a recipe."""
        if edge not in self._values and self._depth < _MAX_DEPTH:
            self._depth += 1
            self._values[edge] = self._new(edge)
            self._depth -= 1
        return self._values.get(edge)

    def _new(self, edge: Edge) -> Value | None:
        node, saved = edge[0], self._saved.get(edge)
        if type(node).__name__ == "AccumulateGrad":
            return self._kept(node.variable)
        if saved is None:
            return self._recipe(*edge) if node in self._graph else None
        # A tensor that was written to in place is no longer what its operator made.
        is_fresh = node in self._graph and not (saved._version or saved.storage_offset()) and has_memory(saved)
        if is_fresh and (value := self._recipe(*edge) or self._narrowed(saved)) and value.does_work:
            value = Rebuilt("saved", partial(_laid_out, saved.stride()), value, is_view=True)
            if not value.needs_leaf:
                return value
            if checksums.can_sum(saved):  # stock's copy of a weight outlasts a write to that weight
                return Rebuilt("sealed", Seal(saved).confirm, value, is_view=True)
        return self._kept(saved)

    def _kept(self, tensor: Tensor) -> Value | None:
        if not (is_plain(tensor) and has_memory(tensor)):
            return None
        if not is_weight(tensor):
            return Kept(tensor)
        # A norm's output is rebuilt in another module's backward, where ZeRO-3 and FSDP may not hold the norm's weight.
        return Kept(tensor.detach().clone()) if tensor.dim() < 2 else Kept(tensor, is_leaf=True)

    def _narrowed(self, saved: Tensor) -> Value | None:
        """Returns the value of a float32 copy of a half-precision tensor, which can be kept in half precision."""
        node: Node = saved.grad_fn
        source, output = node.next_functions[0] if node.name() == "ToCopyBackward0" else (None, 0)
        if source is None or saved.dtype != torch.float32 or saved.dim() < 2:
            return None
        dtype = source._input_metadata[output].dtype
        is_half = dtype in (torch.bfloat16, torch.float16)
        return Rebuilt("float", Tensor.float, Kept(saved.detach().to(dtype))) if is_half else None

    def _operand(self, node: Node, key: str | int, index: int | None = None) -> Value | None:
        """Returns the value of an operator's input: the one saved under ``key``, or else its input number ``index``."""
        if (slot := self._graph[node].get(key)) is not None:
            value = self.recipe_for(slot.tensor) or self._kept(slot.tensor)
        else:
            value = None if index is None else self._at(node.next_functions[index])
        # A weight matrix is sure to be there only in the backward of the operator that it was cast for.
        return None if value is None or value.needs_leaf else value

    def _recipe(self, node: Node, output: int) -> Value | None:
        name, facts = node.name(), self._facts
        function: Callable[..., Tensor]
        inputs: list[Value | None]
        if name in _VIEWS or name in ("ToCopyBackward0", "CloneBackward0"):
            if (source := self._at(node.next_functions[0])) is None:
                return None
            if name in _VIEWS:
                return Rebuilt(name, _VIEWS[name](node, output), source, is_view=True)
            return Rebuilt(name, partial(Tensor.to, dtype=node._input_metadata[0].dtype), source)
        if output:
            return None
        if name == "MulBackward0":
            function, inputs = torch.mul, [self._operand(node, "self", 0), self._operand(node, "other", 1)]
        elif name == "AddBackward0" and facts.gate_offset is not None and _adds_to_second_half(node):
            function, inputs = partial(torch.add, other=facts.gate_offset), [self._operand(node, "self", 0)]
        elif unary := _unary(node):
            function, inputs = unary, [self._operand(node, "self")]
        elif facts.eps is not None and name in _NORMS:
            function = partial(_NORMS[name][0], facts.eps)
            inputs = [self._operand(node, key) for key in _NORMS[name][1:] if key in self._graph[node]]
        elif formula := _FORMULAS.get(name) or facts.formulas.get(name):
            function, inputs = formula, [self._operand(node, key) for key in self._graph[node]]
        else:
            return None
        known = [value for value in inputs if value is not None]
        return Rebuilt(name, function, *known) if known and len(known) == len(inputs) else None


def _unary(node: Node) -> Callable[[Tensor], Tensor] | None:
    match node.name():
        case "SiluBackward0":
            return partial(_aten.silu.default)
        case "GeluBackward0":
            return partial(_aten.gelu.default, approximate=node._saved_approximate)
        case "PowBackward0":
            return partial(torch.pow, exponent=node._saved_exponent)
        case "NpuSwigluBackward0":
            return partial(torch.ops.npu.npu_swiglu, dim=_signed(node._saved_dim))
    return None


def _adds_to_second_half(node: Node) -> bool:
    (half, output), (other, _) = node.next_functions
    return other is None and output == 1 and half.name() == "SplitBackward0"


def _signed(number: int) -> int:
    """Returns a node's saved integer, which torch shows as unsigned."""
    return number - 2**64 if number >= 2**63 else number


def _piece(size: int, dim: int, index: int, whole: Tensor) -> Tensor:
    return torch.split(whole, size, dim)[index]


def _laid_out(strides: tuple[int, ...], tensor: Tensor) -> Tensor:
    """Returns the tensor with these strides and no offset, as the views of it expect."""
    if tensor.stride() == strides and not tensor.storage_offset():
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _layer_norm(eps: float, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    return torch.native_layer_norm(x, x.shape[-1:], weight, bias, eps)[0]


_NORMS: dict[str, tuple[Any, ...]] = {  # a function of eps and the inputs, and the names of those inputs
    "NativeLayerNormBackward0": (_layer_norm, "input", "weight", "bias"),
    "FusedRmsNormBackward0": (lambda eps, x, w=None: torch.rms_norm(x, x.shape[-1:], w, eps), "input", "weight"),
    "NpuRmsNormBackward0": (lambda eps, x, w: torch.ops.npu.npu_rms_norm(x, w, eps)[0], "self", "gamma"),
}
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "_LeanRMSNormBackward": norm.scaled,
    "_LeanSwiGLUBackward": lambda gate, up: _aten.silu.default(gate).mul_(up),
}
