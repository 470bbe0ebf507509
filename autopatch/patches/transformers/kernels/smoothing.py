"""Computes ``Trainer``'s label smoothing with ``F.cross_entropy``, which takes deferred logits in chunks."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels import loss
from autopatch.patches import context

RULE = "kernels-transformers.label-smoothing"
_IGNORED = -100


def as_cross_entropy(original: Function) -> Function:
    """Wraps ``LabelSmoother.__call__``."""

    @wraps(original)
    def __call__(self: Any, model_output: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
        logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
        if not torch.compiler.is_compiling() and loss.can_fuse(logits) and 0 <= self.epsilon <= 1:
            fits = type(labels) is Tensor and labels.dtype == torch.int64 and labels.shape == logits.shape[:-1]
            arguments: tuple[Any, ...] = (self, (logits,), labels, *args)
            if fits and context.passes_check(RULE, _smoothed, original, arguments, kwargs):
                return _smoothed(*arguments, **kwargs)
        return original(self, model_output, labels, *args, **kwargs)

    return __call__


def _smoothed(
    self: Any, model_output: tuple[Tensor], labels: Tensor, shift_labels: bool = False, num_items_in_batch: Any = None
) -> Tensor:
    (logits,) = model_output
    if shift_labels:
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    is_ignored = labels == self.ignore_index
    targets = labels.clamp(min=0).masked_fill(is_ignored, _IGNORED).flatten()
    scores = logits.flatten(0, -2).float()  # or a half-precision sum would be rounded
    total = F.cross_entropy(scores, targets, ignore_index=_IGNORED, reduction="sum", label_smoothing=self.epsilon)
    count = (~is_ignored).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
