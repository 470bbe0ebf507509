"""flash-attn's cross-entropy, with label smoothing, a z-loss, and a vocabulary that may be split over ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Returns each token's loss, and the z-loss that is part of it, both [tokens] in float32.

    ``precomputed_lse`` and ``inplace_backward`` only save the GPU's kernel time and memory.
    """
    logits, labels = logits.to(torch.promote_types(logits.dtype, torch.float32)), labels.long()
    logits = logits if logit_scale == 1 else logits * logit_scale
    is_ignored = labels == ignore_index
    if process_group is not None and dist.get_world_size(process_group) > 1:
        losses, lse = _over_ranks(logits, labels, label_smoothing, process_group)
        losses = losses.masked_fill(is_ignored, 0)
    else:
        losses = F.cross_entropy(
            logits, labels, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
        )
        lse = logits.logsumexp(-1) if lse_square_scale else torch.zeros_like(losses)
    z_losses = (lse_square_scale * lse.square()).masked_fill(is_ignored, 0)
    return losses + z_losses, z_losses.detach()


def _over_ranks(logits: Tensor, labels: Tensor, smoothing: float, group: Any) -> tuple[Tensor, Tensor]:
    """Returns the losses and the logsumexp, where each rank has an equal, consecutive share of the vocabulary."""
    width = logits.size(1)
    largest = logits.detach().amax(-1)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    own_labels = labels - dist.get_rank(group) * width
    at_label = logits.gather(1, own_labels.clamp(0, width - 1)[:, None])[:, 0]
    target = (1 - smoothing) * at_label.masked_fill((own_labels < 0) | (own_labels >= width), 0)
    if smoothing:
        target = target + smoothing * logits.mean(-1) / dist.get_world_size(group)
    own = torch.stack([(logits - largest[:, None]).exp().sum(-1), target])
    total = own.detach().clone()
    dist.all_reduce(total, group=group)
    exponentials, target = total + (own - own.detach())  # every rank has the same loss, so backward sends nothing
    lse = exponentials.log() + largest
    return lse - target, lse
