"""Lets ``SyncBatchNorm``, and attention that is limited to GPU back ends, run on a CPU."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.base.types import Function


def keep_math_backend(original: Function) -> Function:
    @wraps(original)
    def _set_sdp_use_math(_enabled: bool) -> None:
        original(True)

    return _set_sdp_use_math


def no_check_of_batch_norms(self: Any, module: Any) -> None:
    return None


def sync_batch_norm(original: Function) -> Function:
    """Computes ``SyncBatchNorm`` in training from plain operators and differentiable all-reduces."""
    from autopatch.parallel.split import Collective

    @wraps(original)
    def forward(self: Any, input: Tensor) -> Any:
        if not (self.training and input.is_cpu and dist.is_initialized()):
            return original(self, input)
        self._check_input_dim(input)

        def all_reduce(part: Tensor) -> Tensor:
            add = partial(_sum_over_ranks, group=self.process_group)
            return Collective.apply(add, add, part)[0]

        x = input.to(torch.promote_types(input.dtype, torch.float32))
        dims, shape = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
        count = all_reduce(x.new_tensor(x.numel() // x.size(1), dtype=torch.float64)).item()
        mean = all_reduce(x.sum(dims)) / count
        centred = x - mean.view(shape)
        variance = all_reduce(centred.square().sum(dims)) / count
        if self.track_running_stats:
            with torch.no_grad():
                self.num_batches_tracked += 1
                momentum = 1 / self.num_batches_tracked.item() if self.momentum is None else self.momentum
                self.running_mean.lerp_(mean.to(self.running_mean.dtype), momentum)
                self.running_var.lerp_((variance * count / (count - 1)).to(self.running_var.dtype), momentum)
        output = centred * (variance + self.eps).rsqrt().view(shape)
        output = output if self.weight is None else output * self.weight.view(shape)
        return (output if self.bias is None else output + self.bias.view(shape)).to(input.dtype)

    return forward


def _sum_over_ranks(part: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor]:
    total = part.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return (total,)
