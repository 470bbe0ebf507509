"""Lets MindSpore's linear layers take mixed dtypes. They call primitives, and so bypass the rule on ``linear``."""

from __future__ import annotations

from functools import wraps
from typing import Any

from mindspore import ops

from autopatch.base.types import Function
from autopatch.patches import operators


def mixed_layer(original: Function) -> Function:
    linear = operators.mixed_linear(ops.dense)

    @wraps(original)
    def construct(self: Any, x: Any) -> Any:
        if not operators.are_mixed(x, self.weight, self.bias) or _casts_by_itself(self):
            return original(self, x)
        output = linear(x, self.weight, self.bias)
        return self.activation(output) if getattr(self, "activation_flag", False) else output

    return construct


def _casts_by_itself(cell: Any) -> bool:
    """Says whether ``to_float`` was called on the cell, which then casts its own inputs."""
    return any(cell.get_flags().get(name) for name in ("fp16", "bf16", "fp32"))
