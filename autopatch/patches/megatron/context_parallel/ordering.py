"""Makes the gradients of a compiled block arrive in one order on all ranks, as each is all-reduced when it arrives.

``torch.compile`` may cut the same code into different graphs on different ranks; Megatron's warnings on rank 0 are
enough for that. So one autograd node at the block's input also has an edge to each parameter. Backward reaches it last,
and no gradient is complete until then.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches import compiling
from autopatch.patches.arguments import editing
from autopatch.patches.megatron.context_parallel import gradients

_held: ContextVar[tuple[Tensor, ...]] = ContextVar("held", default=())


class _HoldBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return states.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count


def _holding_back(states: Any, parameters: tuple[Tensor, ...]) -> Any:
    return _HoldBack.apply(states, *parameters) if parameters else states  # type: ignore[no-untyped-call]


def run(block: Any, compute: Function, states: Tensor) -> Any:
    """Returns ``compute(states)``, which runs the block."""
    is_due = torch.is_grad_enabled() and (compiling.is_wanted() or is_compiled(block))
    token = _held.set(held := gradients.averaged_on_arrival(block) if is_due else ())
    try:
        return compute(_holding_back(states, held))
    finally:
        _held.reset(token)


def is_compiled(block: Any) -> bool:
    """Says whether the script has compiled a part of the block. It remembers that, as patches may later hide it."""
    block._autopatch_is_compiled = vars(block).get("_autopatch_is_compiled") or any(map(_is_compiled, block.modules()))
    return bool(block._autopatch_is_compiled)


def _is_compiled(module: Any) -> bool:
    forward = vars(module).get("forward")
    return (
        getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(forward, "_torchdynamo_orig_callable")
        or hasattr(type(module).forward, "_torchdynamo_orig_callable")
    )


def also_in_recompute(original: Function) -> Function:
    """Wraps Megatron's ``checkpoint``, whose recomputation has a backward pass of its own."""

    def in_order(function: Function) -> Function:
        if not (held := _held.get()):
            return function
        return lambda states, *rest: function(_holding_back(states, held), *rest)

    return editing(original, function=in_order)
