"""Runs an output layer as deferred logits, so that it fuses with the cross-entropy that follows, under ``--check``."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import dlpack

from autopatch.base.types import Function
from autopatch.kernels import devices, loss
from autopatch.kernels.deferred import Deferred
from autopatch.kernels.loss import chunks
from autopatch.patches import context


def deferred(rule: str, hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None) -> loss.Logits:
    """Returns ``F.linear`` of these operands as deferred logits, whose loss ``--check`` compares under ``rule``."""
    for module in (torch, dlpack):
        if module.to_dlpack is torch._C._to_dlpack:
            context.assign(module, "to_dlpack", _to_dlpack)
    logits = loss.linear(hidden_states, weight, bias)
    logits.origin.compute = partial(_checked, rule)
    logits.origin.approves = partial(_deferral_passes, rule) if context.is_checking() else None
    return logits


@wraps(torch._C._to_dlpack)
def _to_dlpack(tensor: Tensor) -> Any:
    """Builds a deferred tensor before exporting it, as torch's ``to_dlpack`` reads memory without an operator."""
    return torch._C._to_dlpack(tensor.plain() if isinstance(tensor, Deferred) else tensor)


def _deferral_passes(rule: str, origin: loss.Origin, to_loss: Function) -> bool:
    """For ``--check``, says whether the model's steps from logits to loss agree on deferred and on plain logits."""
    if isinstance(origin.hidden_states, Deferred):  # under --cp, building the logits is a collective
        return True

    def side(linear: Function) -> Function:
        def run(hidden_states: Tensor, weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
            logits = linear(hidden_states, weight, bias)
            return {"loss": to_loss(logits), "logits": logits.detach() * 1.0}

        return run

    given = zip((origin.hidden_states, *origin.head[1:]), origin.needs_gradient, strict=True)
    operands = tuple(None if part is None else part.detach().requires_grad_(needed) for part, needed in given)
    return context.passes_check(rule, side(loss.linear), side(F.linear), operands, {})


def _checked(rule: str, *args: Any) -> Any:
    """Computes the losses and gradients by the chunked kernel, or by the plain formula if that fails ``--check``."""
    passes = context.passes_check(rule, *_KERNEL_AND_REFERENCE, args, {})
    return (chunks.losses_and_gradients if passes else chunks.by_formula)(*args)


def _named(compute: Function) -> Function:
    """Makes ``compute`` return a dict, so that ``--check`` can name the result that differs."""

    def named(task: chunks.Task, needed: Any, grad_output: Tensor | None = None) -> dict[str, Any]:
        losses, gradients = compute(task, needed, grad_output)
        gradients = [None if gradient is None else gradient.to(losses.dtype) for gradient in gradients]
        return {"losses": losses, "gradient": dict(zip(chunks.Head._fields, gradients, strict=True))}

    return named


_KERNEL_AND_REFERENCE = _named(chunks.losses_and_gradients), _named(chunks.by_formula)


def why_not_worth_it(*operands: Tensor) -> str:
    """Says why the logits of (hidden_states, weight[, bias]) should not be deferred, or returns "" if they should."""
    hidden_states, weight = operands[:2]
    if hidden_states.shape[-1:] != weight.shape[1:] or len(set(map(devices.matmul_dtype, operands))) > 1:
        return "its input does not fit its output layer"
    # The kernel holds a copy of the weight, which would then be the larger tensor.
    return "it had fewer tokens than its hidden size" if hidden_states.numel() < weight.size(1) ** 2 else ""
