"""Keeps Megatron's recompute from making a parameter that a layer returns into an output of the graph."""

from __future__ import annotations

from functools import wraps
from typing import Any

from torch import nn

from autopatch.base.types import Function


def as_aliases(original: Function) -> Function:
    """Returns an alias of such a parameter. Its gradient still reaches the parameter, in the recomputed pass."""

    @wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        if not isinstance(outputs, tuple):
            return outputs
        return tuple(output.detach() if isinstance(output, nn.Parameter) else output for output in outputs)

    return forward
