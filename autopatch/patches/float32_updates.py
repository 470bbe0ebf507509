"""What the optimizers of Apex and bitsandbytes have in common: float32 arithmetic, whatever the parameters' dtype."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

Group = dict[str, Any]
LATE_STEP = 2.0**40  # by which both of Adam's bias corrections are exactly 1
_BUCKET_ELEMENTS = 2**25  # bounds the memory of the float32 copies


class Float32Optimizer(torch.optim.Optimizer):
    """An optimizer whose state may be more precise than its parameters. A subclass defines ``update_group``."""

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self.prepare_step()
            for group in self.param_groups:
                params = [param for param in group["params"] if param.grad is not None]
                if any(param.grad.is_sparse for param in params):
                    raise RuntimeError(f"{type(self).__name__} does not support sparse gradients.")
                self.update_group(group, params)
        return loss

    def prepare_step(self) -> None:
        """Computes what depends on all the groups."""

    def update_group(self, group: Group, params: list[Tensor]) -> None:
        """Updates the parameters of one group that have gradients."""
        raise NotImplementedError

    def state_of(self, param: Tensor, name: str, dtype: torch.dtype, copies: int = 1) -> Tensor:
        """Returns one of a parameter's running statistics, which start at zero."""
        state = self.state[param]
        if name not in state:
            zeros = torch.zeros_like(param, dtype=dtype, memory_format=torch.contiguous_format)
            state[name] = zeros if copies == 1 else torch.stack([zeros] * copies)
        statistic: Tensor = state[name]
        return statistic

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has just rounded each statistic to its parameter's dtype.
        for saved_group, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, param in zip(saved_group["params"], group["params"], strict=True):
                for name, value in state_dict["state"].get(index, {}).items():
                    if isinstance(value, Tensor) and value.dtype == torch.float32 != param.dtype and name != "step":
                        self.state[param][name] = value.to(param.device, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        # torch keeps only the groups and the state, but these optimizers have options in attributes too.
        options = {name: value for name, value in vars(self).items() if type(value) in (bool, int)}
        return {**options, **super().__getstate__()}


def buckets(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Splits parameters into consecutive runs that are updated together."""
    bucket: list[Tensor] = []
    size = 0
    for param in params:
        if bucket and (size + param.numel() > _BUCKET_ELEMENTS or param.device != bucket[0].device):
            yield bucket
            bucket, size = [], 0
        bucket.append(param)
        size += param.numel()
    if bucket:
        yield bucket


def precise(tensor: Tensor) -> Tensor:
    """Returns a contiguous tensor of at least float32, which is the argument itself if that is one."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()


def gradients(params: Sequence[Any]) -> list[Tensor]:
    return [precise(param.grad) for param in params]


@contextmanager
def in_float32(*lists: Sequence[Tensor]) -> Iterator[list[list[Tensor]]]:
    """Gives ``precise`` forms of tensors to update in place, and writes those that are copies back afterwards."""
    working = [[precise(tensor) for tensor in tensors] for tensors in lists]
    yield working
    for tensors, results in zip(lists, working, strict=True):
        for tensor, result in zip(tensors, results, strict=True):
            if result is not tensor:
                tensor.copy_(result)


def fused_adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    group: Group,
    step: float,
    decoupled: bool,
) -> None:
    """Runs torch's fused Adam kernel as step number ``step``, on ``precise`` tensors of one device."""
    steps = list(torch.full((len(params),), step - 1, dtype=torch.float32, device=params[0].device).unbind())
    adam(
        params, grads, exp_avgs, exp_avg_sqs, [], steps, fused=True, decoupled_weight_decay=decoupled, amsgrad=False,
        beta1=float(group["betas"][0]), beta2=float(group["betas"][1]), lr=float(group["lr"]), eps=group["eps"],
        weight_decay=group["weight_decay"], maximize=False,
    )  # fmt: skip
