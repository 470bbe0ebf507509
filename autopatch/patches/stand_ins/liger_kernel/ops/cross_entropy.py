"""Cross-entropy on logits that have been computed."""

from __future__ import annotations

import torch
from torch import Tensor

from autopatch.patches.stand_ins.liger_losses import Loss, Results


class LigerCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,  # only permits Liger to overwrite the logits
    ) -> Results:
        options = Loss(
            weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap, return_z_loss,
            return_token_accuracy, return_predicted_tokens,
        )  # fmt: skip
        target, dtype = target.long(), loss_dtype or _input.dtype
        losses, z_losses = options.per_token(_input, target, may_sum=True)
        predictions = _input.argmax(-1) if options.needs_predictions else None
        loss, z_loss, accuracy, predictions = options.results(losses, z_losses, target, predictions)
        return loss.to(dtype), None if z_loss is None else z_loss.to(dtype), accuracy, predictions
