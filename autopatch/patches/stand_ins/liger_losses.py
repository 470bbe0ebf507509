"""Liger's cross-entropy and its options, for the stand-in's losses and for a model's ``forward``."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels.loss import chunks

Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # loss, z-loss, accuracy and predicted tokens
_CHUNK_ELEMENTS = 2**25


@dataclass(frozen=True)
class Loss:
    weight: Tensor | None = None  # for each class
    ignore_index: int = -100
    lse_square_scale: float = 0.0
    label_smoothing: float = 0.0
    reduction: str = "mean"
    softcap: float | None = None
    return_z_loss: bool = False
    return_token_accuracy: bool = False
    return_predicted_tokens: bool = False
    use_token_scaling: bool = False  # weights each token by the probability of its label, as a constant

    def __post_init__(self) -> None:
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", and not {self.reduction!r}.')
        if self.softcap is not None and self.softcap <= 0:
            raise ValueError(f"softcap must be positive or None, and not {self.softcap}.")

    @property
    def is_fusable(self) -> bool:
        """Says whether ``per_token`` keeps deferred logits deferred."""
        return (
            self.weight is None and not self.lse_square_scale and not (self.use_token_scaling and self.label_smoothing)
        )

    @property
    def needs_predictions(self) -> bool:
        return self.return_token_accuracy or self.return_predicted_tokens

    def per_token(self, logits: Tensor, target: Tensor, may_sum: bool = False) -> tuple[Tensor, Tensor]:
        """Returns each token's cross-entropy and z-loss. With ``may_sum``, the first may be summed already."""
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.softcap is not None:
            scores = (scores / self.softcap).tanh() * self.softcap
        # The fused kernel computes the gradients of a sum in the same pass.
        is_summed = may_sum and self.reduction != "none" and not self.use_token_scaling
        losses = F.cross_entropy(
            scores,
            target,
            weight=None if self.weight is None else self.weight.to(scores),
            ignore_index=self.ignore_index,
            reduction="sum" if is_summed else "none",
            label_smoothing=self.label_smoothing,
        )
        z_losses = torch.zeros_like(target, dtype=scores.dtype)
        if self.lse_square_scale:
            z_losses = torch.where(
                target != self.ignore_index, self.lse_square_scale * scores.logsumexp(-1).square(), 0.0
            )
        if not self.use_token_scaling:
            return losses, z_losses
        surprisal = losses.detach()
        if self.weight is not None or self.label_smoothing:
            surprisal = F.cross_entropy(scores.detach(), target, ignore_index=self.ignore_index, reduction="none")
        return losses * (-surprisal).exp(), z_losses * (-surprisal).exp()

    def results(self, losses: Tensor, z_losses: Tensor, target: Tensor, predictions: Tensor | None) -> Results:
        """Reduces what ``per_token`` gave. A mean over no labels is 0."""
        labelled = target != self.ignore_index
        count = labelled.sum().clamp(min=1)
        if self.reduction != "none":
            losses, z_losses = losses.sum(), z_losses.sum()
        if self.reduction == "mean":
            total = count
            if self.weight is not None:
                total = (self.weight.to(losses)[target * labelled] * labelled).sum()
            losses, z_losses = losses / torch.where(total == 0, 1, total), z_losses / count
        accuracy = None
        if predictions is not None:
            predictions = predictions.masked_fill(~labelled, -1)
            accuracy = ((predictions == target) & labelled).float()
            accuracy = accuracy if self.reduction == "none" else accuracy.sum() / count
        return (
            losses + z_losses,
            z_losses.detach() if self.return_z_loss else None,
            accuracy if self.return_token_accuracy else None,
            predictions if self.return_predicted_tokens else None,
        )


def tokens_per_chunk(weight: Tensor) -> int:
    return max(_CHUNK_ELEMENTS // len(weight), 1)


@torch.no_grad()
def predictions_of(head: chunks.Head) -> Tensor:
    """Returns each token's most likely class, and holds only a chunk of the logits at a time."""
    parts = head.hidden_states.split(tokens_per_chunk(head.weight))
    return torch.cat([F.linear(part, head.weight, head.bias).argmax(-1) for part in parts])
