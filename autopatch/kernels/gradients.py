"""The way out for a kernel that meets a case it does not cover, such as a second derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def needs_formula(grad_output: Tensor) -> bool:
    """Whether this backward pass is differentiated in turn, or is vectorised, as for a Jacobian."""
    functorch = torch._C._functorch
    return bool(
        torch.is_grad_enabled()
        or functorch.is_legacy_batchedtensor(grad_output)
        or functorch.is_batchedtensor(grad_output)
    )


def may_overwrite() -> bool:
    """Whether a kernel may write to an operator's result. Selective checkpointing keeps those for backward."""
    return not any(type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack())


def gradients_of(
    formula: Callable[..., Tensor], inputs: Sequence[Any], needed: Sequence[bool], grad_output: Tensor
) -> list[Tensor | None]:
    """One for each input, by autograd. Under ``create_graph`` they can be differentiated in turn."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets a node of its own, or a gradient would count twice where one input was computed from another.
        inputs = [part.view_as(part) if wanted else part for part, wanted in zip(inputs, needed, strict=False)]
        output = formula(*inputs)
    wanted_inputs = [part for part, wanted in zip(inputs, needed, strict=False) if wanted]
    found = iter(torch.autograd.grad(output, wanted_inputs, grad_output, create_graph=keeps_graph))
    return [next(found) if wanted else None for wanted in needed[: len(inputs)]]


def with_second_derivatives(output: Tensor, formula: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """``output`` equals ``formula(*inputs)``. Backward is its own, or the formula's where that is needed."""
    return _EitherWay.apply(output, formula, *inputs)


class _EitherWay(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, output: Tensor, formula: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.formula = formula
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if needs_formula(grad_output):
            return None, None, *gradients_of(ctx.formula, ctx.saved_tensors, needed, grad_output)
        return grad_output, None, *[None] * len(needed)
