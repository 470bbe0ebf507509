"""Records the operations by which a layer turns attention scores into weights, for as long as they are standard."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopatch.base.types import Function

# torch's own. If a script has wrapped torch.matmul, its wrapper has run already, and must not run again in the replay.
MATMUL = torch._C._VariableFunctions.matmul
_OPERATIONS = {"truediv": "div", "iadd": "add_", "imul": "mul_", "idiv": "div_", "itruediv": "div_"}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MASK = "mask"  # in place of the arguments of the operation that adds the mask


class Step(NamedTuple):
    """A formula after one more operation."""

    formula: Formula
    mask: Tensor | None = None  # if the operation adds one
    is_in_place: bool = False


class Formula(NamedTuple):
    """Describes ``dropout(softmax(query @ key.T * scale + mask))``. ``operations`` has the layer's order and casts."""

    value_dtype: torch.dtype | None = None
    operations: tuple[tuple[Function, Any, dict[str, Any]], ...] = ()
    scale: float = 1.0
    dropout: float = 0.0
    has_mask: bool = False
    has_softmax: bool = False

    def weights(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        """Replays the operations, and returns the weights, [batch, num_heads, q_len, kv_len]."""
        result = MATMUL(query, key.mT)
        for function, args, kwargs in self.operations:
            result = function(result, *((mask,) if args is _MASK else args), **kwargs)
        return result

    def then(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
        """Returns the formula with one more operation on the scores, or None if it would no longer be standard."""
        name = getattr(function, "__name__", "")
        name = name[2:-2] if name.startswith("__") else name
        name = _OPERATIONS.get(name, name)
        longer = self._replace(operations=(*self.operations, (function, args, kwargs)))
        given = (*args, *kwargs.values())
        if name in ("float", "to", "type"):
            is_cast = len(given) == (name != "float") and all(_is_float_dtype(item) for item in given)
            return Step(longer) if is_cast else None
        if name == "dropout":
            if args or not self.has_softmax or self.dropout or kwargs.get("inplace") or "training" not in kwargs:
                return None
            return Step(longer._replace(dropout=float(kwargs["p"]) if kwargs["training"] else 0.0))
        if self.has_softmax:
            return None
        if name == "softmax":
            is_over_keys = len(args) < 2 and (args[0] if args else kwargs.get("dim")) in (-1, 3)
            is_float = kwargs.get("dtype") in (None, *_FLOATS)
            return Step(longer._replace(has_softmax=True)) if is_over_keys and is_float else None
        if len(args) != 1 or kwargs:
            return None
        (other,), is_in_place = args, name.endswith("_")
        if name in ("add", "add_") and not self.has_mask and _is_mask(other):
            operations = (*self.operations, (function, _MASK, {}))
            return Step(self._replace(operations=operations, has_mask=True), other, is_in_place)
        if name in ("mul", "mul_", "div", "div_") and _is_positive_number(other):
            factor = float(other) if name.startswith("mul") else 1 / float(other)
            # After the mask, its lowest value must stay finite and still mask its key out, which limits the factor.
            if not self.has_mask or 2**-6 <= factor <= 1:
                return Step(longer._replace(scale=self.scale * factor), None, is_in_place)
        return None


def _is_float_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value in _FLOATS


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 4 and value.is_floating_point() and not value.requires_grad


def _is_positive_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_constant = type(value) is Tensor and not (value.dim() or value.requires_grad) and value.is_cpu
        return is_constant and float(value) > 0
    return isinstance(value, int | float) and value > 0
