"""Defers a model's logits while it computes its own loss, so that the output layer and the cross-entropy are fused."""

from __future__ import annotations

import inspect
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import dlpack

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels import devices, loss
from autopatch.kernels.deferred import Deferred
from autopatch.kernels.loss import chunks
from autopatch.patches import context
from autopatch.patches.fusing import layers, recognition
from autopatch.patches.stock_torch import Replaced

RULE = "kernels-transformers.loss"
_REPLACED = Replaced("forward", "linear", "cross_entropy", "log_softmax", "nll_loss")


def in_every_model(post_init: Function) -> Function:
    @wraps(post_init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        defer_logits(self, RULE, DeferringHead)
        return post_init(self, *args, **kwargs)

    return wrapper


def defer_logits(model: Any, rule: str, kind: type[DeferringHead]) -> None:
    """Wraps the ``forward`` of a model that computes a loss, so that ``kind`` runs in place of its output layer."""
    takes_labels = "labels" in inspect.signature(type(model).forward).parameters
    if takes_labels and (model.base_model is not model or _head(model) is not None):  # not a bare backbone
        layers.wrap_method(type(model), "forward", rule, partial(_wrap, rule, kind))
        for module in (torch, dlpack):
            if module.to_dlpack is torch._C._to_dlpack:
                context.assign(module, "to_dlpack", _to_dlpack)


@wraps(torch._C._to_dlpack)
def _to_dlpack(tensor: Tensor) -> Any:
    """Builds a deferred tensor before exporting it, as torch's ``to_dlpack`` reads memory without an operator."""
    return torch._C._to_dlpack(tensor.plain() if isinstance(tensor, Deferred) else tensor)


def _wrap(rule: str, kind: type[DeferringHead], original: Function) -> Function:
    position = list(inspect.signature(original).parameters).index("labels") - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        name = type(self).__name__
        if torch.compiler.is_compiling():
            outcomes.count_layer(rule, name, layers.COMPILED)
            return original(self, *args, **kwargs)
        labels = args[position] if position < len(args) else kwargs.get("labels")
        head = None if labels is None else _head(self)
        if isinstance(getattr(head, "forward", None), DeferringHead):  # a subclass or an outer model did it
            return original(self, *args, **kwargs)
        if reason := "it was given no labels" if labels is None else _why_not(head):
            outcomes.count_layer(rule, name, reason)
            return original(self, *args, **kwargs)

        deferring = vars(head)["forward"] = kind(head, rule)
        try:
            output = original(self, *args, **kwargs)
        finally:
            vars(head).pop("forward", None)
        outcomes.count_layer(rule, name, deferring.finish())
        return output

    return layers.looking_like(original, forward, rule)


def _head(model: Any) -> Any:
    try:
        return model.get_output_embeddings()
    except Exception:  # transformers never calls it in a forward pass, so it need not work
        return None


def _why_not(head: Any) -> str:
    if not isinstance(head, nn.Module):
        return "it has no output layer over a vocabulary"
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        return "its output layer is not a plain Linear"
    return _REPLACED.why_changed()


class DeferringHead:
    """Replaces the output layer's ``forward`` for one call of the model, and returns deferred logits where it can."""

    def __init__(self, head: Any, rule: str) -> None:
        self._head, self._rule = head, rule
        self.origins: list[loss.Origin] = []  # one for each call whose logits were deferred
        self._why_not_deferred = "it did not call its output layer"

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self._head.weight, self._head.bias
        if torch.compiler.is_compiling():
            return F.linear(input, weight, bias)
        operands = [input, weight] if bias is None else [input, weight, bias]
        self._why_not_deferred = self.why_no_kernel(*operands) or _why_not_worth_it(operands)
        if self._why_not_deferred:
            return F.linear(input, weight, bias)
        logits = loss.linear(input, weight, bias)
        logits.origin.compute = partial(_checked, self._rule)
        logits.origin.approves = partial(_deferral_passes, self._rule) if context.is_checking() else None
        self.origins.append(logits.origin)
        return logits

    def why_no_kernel(self, *operands: Tensor) -> str:
        return recognition.why_no_kernel(*operands, replaces=_REPLACED)

    def finish(self) -> str:
        """Notes that the model has returned. Returns the reason that its loss was not fused, or ""."""
        for origin in self.origins:
            origin.is_out = True
        if not self.origins:
            return self._why_not_deferred
        if any(origin.was_built for origin in self.origins):
            return "it does more to its logits than scale or cap them"
        return "" if any(origin.was_fused for origin in self.origins) else "its loss is not cross-entropy"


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


def _why_not_worth_it(operands: list[Tensor]) -> str:
    hidden_states, weight = operands[:2]
    if hidden_states.shape[-1:] != weight.shape[1:] or len(set(map(devices.matmul_dtype, operands))) > 1:
        return "its input does not fit its output layer"
    # The kernel holds a copy of the weight, which would then be the larger tensor.
    return "it had fewer tokens than its hidden size" if hidden_states.numel() < weight.size(1) ** 2 else ""
