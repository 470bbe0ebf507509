"""Joins the softmax of a vocabulary that is split over ranks, by exchanging four numbers for each token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Shard:
    """Describes this rank's part of the vocabulary, for one loss. All ranks have the same tokens and labels.

    As in Megatron, a label that no rank has counts as the likeliest class in the loss, and as none in the gradient.
    """

    first: int  # the class of this rank's first logit
    gather: Callable[[Tensor], Tensor]  # stacks a tensor from every rank
    # Each token's loss and the divisor of its exponentials, [tokens, 2], so that backward need not communicate.
    results: Tensor
    is_known: bool = False  # whether forward has filled ``results``

    def combine(
        self, tokens: slice, largest: Tensor, sums: Tensor, picked: Tensor, is_own: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the losses of some tokens, and what ``exp(logits - largest)`` must be divided by on this rank.

        The arguments are [tokens, 1]: this rank's largest logit, its sum of those exponentials, the label's logit, and
        whether this rank has that label.
        """
        if not self.is_known:
            own = torch.stack([largest, sums, picked.masked_fill(~is_own, 0), is_own.to(sums.dtype)])
            every_largest, every_sum, every_picked, owners = self.gather(own).unbind(1)
            top = every_largest.amax(0)
            total = (every_sum * (every_largest - top).exp()).sum(0)
            losses = total.log() - (every_picked.sum(0) - top) * owners.sum(0)
            self.results[tokens] = torch.cat([losses, total * (top - largest).exp()], 1)
        return self.results[tokens, :1], self.results[tokens, 1:]
