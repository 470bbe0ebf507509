"""Computes the loss under ``--cp``: each rank takes the cross-entropy of its own tokens, and the ranks sum those."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels.loss import Logits, Share
from autopatch.parallel.split import Split, summed
from autopatch.patches import whole
from autopatch.patches.transformers.context_parallel import model
from autopatch.patches.transformers.context_parallel.call import ModelCall
from autopatch.patches.transformers.kernels import loss

RULE = "context-parallel-transformers.loss"


def in_every_model(post_init: Function) -> Function:
    @wraps(post_init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = post_init(self, *args, **kwargs)
        loss.defer_logits(self, RULE, _ShardingHead)  # last, so that it takes over from the plain fused loss
        model.keep_out_of_graphs(type(self), RULE)
        return result

    return wrapper


class _ShardingHead(loss.DeferringHead):
    """The output layer's ``forward``, whose deferred logits let each rank compute the loss of its own tokens only."""

    _was_sharded = False
    _call: ModelCall | None = None

    def why_no_kernel(self, *operands: Tensor) -> str:
        hidden_states = operands[0]
        if isinstance(hidden_states, whole.Whole):
            hidden_states = hidden_states.memory.shard if hidden_states.is_pending else hidden_states.resolved()
        return super().why_no_kernel(hidden_states, *operands[1:])

    def __call__(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or (call := model.split_call()) is None:
            return super().__call__(input)
        self._call = call
        with call.region.part([input]) as close:
            logits = super().__call__(input)
            if isinstance(logits, Logits):
                logits.origin.share, self._was_sharded = _own_tokens(logits.origin.hidden_states, call.group), True
                close(logits)
        return logits

    def finish(self) -> str:
        """Lets the script go on to read its logits, on one rank alone if it likes.

        Returns the reason that the loss was not computed on shards, or "".
        """
        for origin in self.origins:
            origin.share = None
            if self._call is not None and isinstance(origin.hidden_states, whole.Whole):
                self._call.keep_readable(origin.hidden_states)
        return super().finish() or ("" if self._was_sharded else "the call was not split")


def _own_tokens(hidden_states: Tensor, group: dist.ProcessGroup) -> Share:
    """Describes, for the loss kernel, this rank's shard of ``hidden_states``, which are [..., seq, hidden_size]."""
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
