"""Each rank of a split call works out the loss of its own tokens, and the ranks add those up."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels.loss import Logits, Share
from autopatch.parallel.split import Split, summed
from autopatch.patches.transformers.context_parallel import model, whole
from autopatch.patches.transformers.kernels import loss

RULE = "context-parallel-transformers.loss"


def in_every_model(post_init: Function) -> Function:
    @wraps(post_init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = post_init(self, *args, **kwargs)
        loss.defer_logits(self, RULE, _Sharing)  # last, so that it is around the kernel rule's
        return result

    return wrapper


class _Sharing(loss.Deferring):
    _was_shared = False

    def why_no_kernel(self, *operands: Tensor) -> str:
        hidden_states = operands[0]
        return super().why_no_kernel(
            hidden_states.shard if isinstance(hidden_states, whole.Whole) else hidden_states, *operands[1:]
        )

    def __call__(self, input: Tensor) -> Tensor:
        if (call := model.split_call()) is None:
            return super().__call__(input)
        with call.region.part([input]) as close:
            logits = super().__call__(input)
            if isinstance(logits, Logits):
                logits.origin.share, self._was_shared = _own_tokens(logits.origin.hidden_states, call.group), True
                close(logits)
        return logits

    def finish(self) -> str:
        """From here on, the script may use its logits on one rank alone."""
        for origin in self.origins:
            origin.share = None
            if isinstance(origin.hidden_states, whole.Whole):
                origin.hidden_states.resolved()
        return super().finish() or ("" if self._was_shared else "the call was not split")


def _own_tokens(hidden_states: Tensor, group: Any) -> Share:
    dim = hidden_states.dim() - 2
    split = Split.even(group, hidden_states.size(dim))
    shard = whole.shard_of(hidden_states, split, dim)
    rows = torch.full(hidden_states.shape[:-1], -1, device=hidden_states.device)
    own = rows.narrow(dim, split.own.start, len(split.own))
    own.copy_(torch.arange(own.numel(), device=rows.device).view(own.shape))
    return Share(
        shard.flatten(0, -2),
        rows.flatten(),
        group.size(),
        partial(summed, group=group),
        lambda gradient: whole.WholeGradient.of(gradient.view(shard.shape), split, dim),
    )
