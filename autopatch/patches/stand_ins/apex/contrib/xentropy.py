"""Apex's cross-entropy with label smoothing."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from autopatch.patches.float32_updates import precise


class SoftmaxCrossEntropyLoss:
    @staticmethod
    def apply(
        logits: Tensor, labels: Tensor, smoothing: float = 0.0, padding_idx: int = 0, half_to_float: bool = False
    ) -> Tensor:
        """Returns the loss of each row of ``logits`` [tokens, classes], which is 0 where its label is padding."""
        losses = F.cross_entropy(
            precise(logits), labels, ignore_index=padding_idx, reduction="none", label_smoothing=smoothing
        )
        return losses if half_to_float else losses.to(logits.dtype)
