"""Each rank of a split call works out the loss of an equal share of the tokens that have a label."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

from torch import Tensor, nn

from autopatch.kernels.loss import Logits, Share
from autopatch.parallel.split import summed
from autopatch.patches.arguments import Function
from autopatch.patches.transformers import loss
from autopatch.patches.transformers.context_parallel import model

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

    def __call__(self, input: Tensor) -> Tensor:
        logits = super().__call__(input)
        if isinstance(logits, Logits) and (group := model.group_of_split_call()) is not None:
            logits.origin.share = Share(group.rank(), group.size(), partial(summed, group=group))
            self._was_shared = True
        return logits

    def finish(self) -> str:
        for origin in self.origins:
            origin.share = None  # the script may use its logits on one rank alone
        return super().finish() or ("" if self._was_shared else "the call was not split")
