"""Defers a model's logits while it computes its own loss, so that the output layer and the cross-entropy are fused."""

from __future__ import annotations

import inspect
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels import loss
from autopatch.patches.fusing import layers, logits, recognition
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
        self._why_not_deferred = self.why_no_kernel(*operands) or logits.why_not_worth_it(*operands)
        if self._why_not_deferred:
            return F.linear(input, weight, bias)
        deferred = logits.deferred(self._rule, input, weight, bias)
        self.origins.append(deferred.origin)
        return deferred

    def why_no_kernel(self, *operands: Tensor) -> str:
        return recognition.why_no_kernel(*operands, replaces=_REPLACED)

    def finish(self) -> str:
        """Notes that the model has returned. Returns the reason that its loss was not fused, or ""."""
        for origin in self.origins:
            origin.is_out = True
        if not self.origins:
            return self._why_not_deferred
        if any(origin.usage.was_built for origin in self.origins):
            return "it does more to its logits than scale or cap them"
        return "" if any(origin.usage.was_fused for origin in self.origins) else "its loss is not cross-entropy"
