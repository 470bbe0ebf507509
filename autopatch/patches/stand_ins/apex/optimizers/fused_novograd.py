"""Apex's NovoGrad: Adam with one second moment for each tensor, which is a running norm of its gradient."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autopatch.patches.float32_updates import Group, gradients, in_float32

from ._base import ApexOptimizer, bias_corrections, count_step


class FusedNovoGrad(ApexOptimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if norm_type not in (0, 2):
            raise RuntimeError("FusedNovoGrad's norm_type must be 2, or 0 for the infinity norm.")
        super().__init__(
            params, set_grad_none, amsgrad, lr=lr, bias_correction=bias_correction, betas=betas, eps=eps,
            weight_decay=weight_decay, grad_averaging=grad_averaging, norm_type=norm_type, init_zero=init_zero,
        )  # fmt: skip
        self.moment_mode = 0 if reg_inside_moment else 1

    def update_group(self, group: Group, params: list[Tensor]) -> None:
        count_step(group)
        # The group keeps the running norms in two tensors: those of its float16 parameters, and those of the rest.
        running = group.setdefault("exp_avg_sq", [None, None])
        for index, is_half in enumerate((True, False)):
            members = [param for param in params if (param.dtype == torch.float16) == is_half]
            order = group["norm_type"] or math.inf
            each = [gradients([param])[0].norm(order).float() for param in members]
            norms = torch.stack(each) if each else torch.zeros(0)
            if running[index] is None:
                running[index] = torch.zeros_like(norms) if group["init_zero"] else norms
            if len(running[index]) != len(norms):
                raise RuntimeError("FusedNovoGrad needs gradients for the same parameters in every step.")
            previous, rate = running[index].to(norms.device), 1 - group["betas"][1]
            running[index] = (
                previous.square().lerp(norms.square(), rate).sqrt() if order == 2 else previous.lerp(norms, rate)
            )
            for param, norm in zip(members, running[index], strict=True):
                self._update(group, param, norm)

    def _update(self, group: Group, param: Tensor, norm: Tensor) -> None:
        beta1, decay, (correction1, correction2) = group["betas"][0], group["weight_decay"], bias_corrections(group)
        denominator = norm / math.sqrt(correction2) + group["eps"]
        with in_float32([param], [self.state_of(param, "exp_avg", param.dtype)]) as ([weight], [exp_avg]):
            (grad,) = gradients([param])
            if self.moment_mode == 0:
                grad = (grad / denominator).add_(weight, alpha=decay)
            update = exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1 if group["grad_averaging"] else 1) / correction1
            if self.moment_mode == 1:
                update.div_(denominator).add_(weight, alpha=decay)
            weight.sub_(update, alpha=float(group["lr"]))
