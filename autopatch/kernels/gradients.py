"""Autograd helpers, by which a kernel falls back to a plain formula where its hand-written backward will not do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

if TYPE_CHECKING:

    class TensorFunction(torch.autograd.Function):
        """An autograd Function that returns one tensor. torch leaves ``apply`` untyped."""

        @classmethod
        def apply(cls, *args: Any, **kwargs: Any) -> Tensor: ...

else:
    TensorFunction = torch.autograd.Function


def needs_formula(grad_output: Tensor) -> bool:
    """Says whether backward must use a plain formula: under ``create_graph``, or batched as for a Jacobian."""
    functorch = torch._C._functorch
    return bool(
        torch.is_grad_enabled()
        or functorch.is_legacy_batchedtensor(grad_output)
        or functorch.is_batchedtensor(grad_output)
    )


def may_overwrite() -> bool:
    """Says whether a kernel may modify an operator's output in place. Selective checkpointing caches outputs."""
    if torch.compiler.is_compiling():  # it cannot trace the stack of modes, and plans the memory itself
        return False
    return not any(type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack())


def gradients_of(
    formula: Callable[..., Tensor], inputs: Sequence[Any], needed: Sequence[bool], grad_output: Tensor
) -> list[Tensor | None]:
    """Returns the gradient of ``formula(*inputs)`` for each input that is ``needed``, and None for the others.

    It uses autograd, so under ``create_graph`` the gradients can be differentiated again.
    """
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view gives each input its own node, or a gradient would count twice where one derives from another.
        inputs = [part.view_as(part) if wanted else part for part, wanted in zip(inputs, needed, strict=False)]
        output = formula(*inputs)
    wanted_inputs = [part for part, wanted in zip(inputs, needed, strict=False) if wanted]
    gradients = iter(torch.autograd.grad(output, wanted_inputs, grad_output, create_graph=keeps_graph))
    return [next(gradients) if wanted else None for wanted in needed[: len(inputs)]]


def with_second_derivatives(output: Tensor, formula: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Returns ``output``, which must equal ``formula(*inputs)``, with support for second derivatives.

    An ordinary backward goes through ``output``'s own graph. One with ``create_graph``, or a batched one,
    differentiates ``formula`` instead.
    """
    return _FormulaFallback.apply(output, formula, *inputs)


class _FormulaFallback(TensorFunction):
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
