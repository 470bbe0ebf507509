"""Gives a model's ``forward`` the arguments and results that Liger adds to it."""

from __future__ import annotations

import dataclasses
import inspect
from functools import cache, partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels.loss import Logits
from autopatch.patches import context
from autopatch.patches.fusing import layers
from autopatch.patches.stand_ins.liger_losses import Loss, predictions_of

RULE = "device-liger.liger"
# Stock transformers would pass these on to attention, which ignores them.
_LOSS_OPTIONS = (
    "use_token_scaling", "return_token_accuracy", "return_predicted_tokens", "lse_square_scale", "label_smoothing",
)  # fmt: skip
_RESULTS = ("token_accuracy", "predicted_tokens")


def extend_forward(cls: type) -> None:
    owner: Any = next(base for base in cls.__mro__ if "forward" in vars(base))
    if "labels" in inspect.signature(owner.forward).parameters:
        layers.wrap_method(owner, "forward", RULE, partial(_with_ligers_arguments, owner))


def _with_ligers_arguments(owner: Any, original: Function) -> Function:
    position = list(inspect.signature(original).parameters).index("labels") - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("skip_logits", None)  # the logits are computed only if something reads them
        if len(args) <= position and kwargs.get("labels") is None and kwargs.get("shift_labels") is not None:
            # Stock computes no loss without labels. The call starts again so that the fused loss's wrapper sees them.
            return owner.forward(self, *args, **{**kwargs, "labels": kwargs["shift_labels"]})
        options = {name: kwargs.pop(name) for name in _LOSS_OPTIONS if name in kwargs}
        labels = args[position] if position < len(args) else kwargs.get("labels")
        if labels is None or not any(options.values()):
            return original(self, *args, **kwargs)

        loss, own = _CausalLoss(options), vars(self).get("_loss_function")
        vars(self)["_loss_function"] = loss
        try:
            output = original(self, *args, **kwargs)
        finally:
            del vars(self)["_loss_function"]
            if own is not None:
                vars(self)["_loss_function"] = own
        if loss.results is None:
            changing = [name for name, value in options.items() if value and not name.startswith("return_")]
            if changing:
                cause = f"{type(self).__name__} computes its loss in its own way, so it cannot take {changing[0]}."
                raise context.refusal(RULE, cause)
        return _extended(output, loss.results) if loss.results else output

    return layers.looking_like(original, forward, RULE)


class _CausalLoss:
    """Is a model's ``loss_function`` for one call, and keeps the results other than the loss."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self.results: dict[str, Tensor] | None = None

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        target = shift_labels.reshape(-1).to(logits.device)
        reduction = "mean" if num_items_in_batch is None else "sum"
        options = Loss(ignore_index=ignore_index, reduction=reduction, **self._options)
        logits = logits.reshape(-1, vocab_size)
        losses, z_losses = options.per_token(logits, target, may_sum=True)
        predictions = _predictions(logits) if options.needs_predictions else None
        loss, _, *results = options.results(losses, z_losses, target, predictions)
        self.results = {name: value for name, value in zip(_RESULTS, results, strict=True) if value is not None}
        return loss if num_items_in_batch is None else loss / num_items_in_batch


def _predictions(logits: Tensor) -> Tensor:
    # What may still be pending, a scaling or a soft cap, does not change which class is the most likely.
    if isinstance(logits, Logits) and logits.is_pending and logits.origin.share is None:
        head = logits.origin.head
        if len(head.hidden_states) == len(logits):
            return predictions_of(head)
    return logits.argmax(-1)


def _extended(output: Any, results: dict[str, Tensor]) -> Any:
    if isinstance(output, tuple):
        return (*output, *results.values())
    output_class: type = type(output)
    return _with_result_fields(output_class)(**output, **results)


@cache
def _with_result_fields(output_class: type) -> type:
    """Returns a subclass of a ``ModelOutput``. DDP rebuilds outputs from their fields, so an extra key will not do."""
    fields: Any = [(name, Any, None) for name in _RESULTS]
    return dataclasses.make_dataclass(output_class.__name__, fields, bases=(output_class,))
