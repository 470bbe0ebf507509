"""Apex's Adagrad."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autopatch.patches.float32_updates import Group, gradients, in_float32

from ._base import ApexOptimizer


class FusedAdagrad(ApexOptimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, set_grad_none, lr=lr, eps=eps, weight_decay=weight_decay)
        self.adagrad_w_mode = int(adagrad_w_mode)

    def update_group(self, group: Group, params: list[Tensor]) -> None:
        lr, decay = float(group["lr"]), group["weight_decay"]
        for param in params:
            with in_float32([param], [self.state_of(param, "sum", param.dtype)]) as ([weight], [squares]):
                (grad,) = gradients([param])
                if self.adagrad_w_mode:
                    weight.mul_(1 - lr * decay)
                else:
                    grad = grad.add(weight, alpha=decay)
                weight.addcdiv_(grad, squares.addcmul_(grad, grad).sqrt().add_(group["eps"]), value=-lr)
