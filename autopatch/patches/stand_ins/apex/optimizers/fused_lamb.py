"""Apex's LAMB: Adam on globally clipped gradients, with each tensor's update scaled to that tensor's norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopatch.patches.float32_updates import Group, gradients, in_float32, precise

from ._base import ApexOptimizer, bias_corrections, count_step


class FusedLAMB(ApexOptimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        super().__init__(
            params, set_grad_none, amsgrad, lr=lr, bias_correction=bias_correction, betas=betas, eps=eps,
            weight_decay=weight_decay, grad_averaging=grad_averaging, max_grad_norm=max_grad_norm,
        )  # fmt: skip
        self.adam_w_mode, self.use_nvlamb = int(adam_w_mode), use_nvlamb

    def prepare_step(self) -> None:
        grads = [param.grad for group in self.param_groups for param in group["params"] if param.grad is not None]
        if grads:
            total = torch.stack([precise(grad).norm() for grad in grads]).norm()
            limit = self.defaults["max_grad_norm"]
            self._divisor = torch.where(total > limit, total / limit, 1.0)

    def update_group(self, group: Group, params: list[Tensor]) -> None:
        count_step(group)
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        correction1, correction2 = bias_corrections(group)
        for param in params:
            moments = [self.state_of(param, name, param.dtype) for name in ("exp_avg", "exp_avg_sq")]
            with in_float32([param], moments) as ([weight], [exp_avg, exp_avg_sq]):
                grad = gradients([param])[0] / self._divisor
                if not self.adam_w_mode:
                    grad.add_(weight, alpha=decay)
                exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1 if group["grad_averaging"] else 1)
                exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
                update = (exp_avg / correction1).div_((exp_avg_sq / correction2).sqrt_().add_(group["eps"]))
                if self.adam_w_mode:
                    update.add_(weight, alpha=decay)
                if decay or self.use_nvlamb:
                    weight_norm, update_norm = weight.norm(), update.norm()
                    update.mul_(torch.where((weight_norm != 0) & (update_norm != 0), weight_norm / update_norm, 1.0))
                weight.sub_(update, alpha=float(group["lr"]))
