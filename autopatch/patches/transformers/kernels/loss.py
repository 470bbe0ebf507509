"""Defers a model's logits so that the output layer fuses with the cross-entropy: the model's or the script's."""

from __future__ import annotations

import inspect
import weakref
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels import loss
from autopatch.kernels.loss import saving
from autopatch.patches.fusing import layers, logits, recognition
from autopatch.patches.stock_torch import Replaced

RULE = "kernels-transformers.loss"
_REPLACED = Replaced("forward", "linear", "cross_entropy", "log_softmax", "nll_loss")
_NO_LABELS = "it was given no labels"
# For each output layer, what became of its logits in calls without labels: without gradients, and with them.
_records: weakref.WeakKeyDictionary[nn.Module, tuple[logits.Record, logits.Record]] = weakref.WeakKeyDictionary()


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
        # Under --cp the ranks must agree, which they need not on what a script does with its logits.
        may_guess = rule == RULE and (torch.is_grad_enabled() or bool(_records)) and not saving.has_hooks()
        head = _head(self) if labels is not None or may_guess else None
        if rule != RULE and isinstance(head, torch._dynamo.OptimizedModule):  # a split call runs it uncompiled
            head = head._orig_mod
        outer = getattr(head, "forward", None)
        if isinstance(outer, _GuessingHead) and labels is not None:  # an outer call has made labels after all
            del vars(head)["forward"]
            outer.is_superseded = True
        elif isinstance(outer, DeferringHead):  # a subclass or an outer model did it
            return original(self, *args, **kwargs)
        if reason := _why_not(head):
            outcomes.count_layer(rule, name, _NO_LABELS if labels is None else reason)
            return original(self, *args, **kwargs)

        deferring = vars(head)["forward"] = _GuessingHead(head, name) if labels is None else kind(head, rule)
        try:
            output = original(self, *args, **kwargs)
        finally:
            vars(head).pop("forward", None)
        if (outcome := deferring.finish()) is not None:
            outcomes.count_layer(rule, name, outcome)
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
        deferred = self.deferred(input, weight, bias)
        self.origins.append(deferred.origin)
        return deferred

    def deferred(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> loss.Logits:
        return logits.deferred(self._rule, input, weight, bias)

    def why_no_kernel(self, *operands: Tensor) -> str:
        return recognition.why_no_kernel(*operands, replaces=_REPLACED)

    def finish(self) -> str | None:
        """Notes that the model has returned. Returns why its loss was not fused, "", or None if that is not known."""
        for origin in self.origins:
            origin.is_out = True
        if not self.origins:
            return self._why_not_deferred
        if any(origin.usage.was_built for origin in self.origins):
            return "it does more to its logits than scale or cap them"
        return "" if any(origin.usage.was_fused for origin in self.origins) else "its loss is not cross-entropy"


class _GuessingHead(DeferringHead):
    """Serves a call without labels, after which the script may take a cross-entropy of its own."""

    def __init__(self, head: Any, model_name: str) -> None:
        super().__init__(head, RULE)
        self._model_name, self.is_superseded = model_name, False

    def why_no_kernel(self, *operands: Tensor) -> str:
        if reason := super().why_no_kernel(*operands):
            return reason
        if operands[1].dim() != 2 or logits.why_too_few(*operands[:2]):
            return _NO_LABELS
        records = _records.setdefault(self._head, (logits.Record(), logits.Record()))
        record = self._record = records[torch.is_grad_enabled()]
        if not (torch.is_grad_enabled() or records[True].expects_loss()):  # inference, and not a training run's test
            return _NO_LABELS
        record.pause = max(0, record.pause - 1)
        return record.why_missed() if record.is_paused() else ""

    def deferred(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> loss.Logits:
        # A script that studies a model may keep its logits while it edits the weights, with no backward in between.
        is_training = self._head.training or self._record.expects_loss()
        deferred = logits.deferred(RULE, input, weight, bias, borrow=None if is_training else False)
        self._record.follow(deferred.origin)
        deferred.origin.usage.on_first_use = partial(_count, self._model_name)
        return deferred

    def finish(self) -> str | None:
        return None if self.origins or self.is_superseded else self._why_not_deferred


def _count(model_name: str, usage: loss.Usage) -> None:
    outcomes.count_layer(RULE, model_name, "" if usage.was_fused else logits.Record(usage).why_missed())
