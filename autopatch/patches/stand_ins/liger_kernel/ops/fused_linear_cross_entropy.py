"""The output layer and its cross-entropy, which hold only a chunk of the logits at a time."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from autopatch.kernels import loss
from autopatch.kernels.loss.chunks import Head
from autopatch.patches.stand_ins.layers import is_traced
from autopatch.patches.stand_ins.liger_losses import Loss, Results, predictions_of, tokens_per_chunk


class LigerFusedLinearCrossEntropyFunction:
    @staticmethod
    def apply(
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        *tuning: Any,  # Liger's choice of back end and of chunk size
    ) -> Results:
        """Takes hidden states [tokens, hidden_size], and returns a float32 loss."""
        options = Loss(
            ce_weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap, return_z_loss,
            return_token_accuracy, return_predicted_tokens, use_token_scaling,
        )  # fmt: skip
        head, target = Head(_input, weight, bias), target.long()
        if options.is_fusable and not is_traced():
            losses, z_losses = options.per_token(loss.linear(*head), target, may_sum=True)
        else:
            losses, z_losses = _recomputed(options, head, target, accum_dtype)
        return options.results(losses, z_losses, target, predictions_of(head) if options.needs_predictions else None)


def _recomputed(options: Loss, head: Head, target: Tensor, accum_dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """Serves the options that the fused kernel lacks, by computing each chunk's logits again in backward."""

    def of_chunk(hidden_states: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return options.per_token(F.linear(hidden_states, weight.to(head.weight.dtype), head.bias), labels)

    # The chunks' gradients are summed in this tensor's dtype.
    weight = head.weight.to(torch.promote_types(head.weight.dtype, accum_dtype or head.weight.dtype))
    size = tokens_per_chunk(weight)
    parts = [
        checkpoint(of_chunk, hidden_states, weight, labels, use_reentrant=False, preserve_rng_state=False)
        for hidden_states, labels in zip(head.hidden_states.split(size), target.split(size), strict=True)
    ]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])
