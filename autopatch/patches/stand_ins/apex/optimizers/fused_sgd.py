"""Apex's SGD with momentum."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import required

from autopatch.patches.float32_updates import Group, gradients, in_float32

from ._base import ApexOptimizer


class FusedSGD(ApexOptimizer):
    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,  # only apex.amp reads it
        set_grad_none: bool = False,
    ) -> None:
        if min(0 if lr is required else lr, momentum, weight_decay) < 0:
            raise ValueError("FusedSGD's lr, momentum and weight_decay must not be negative.")
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("nesterov=True needs a momentum, and no dampening.")
        options = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, set_grad_none, False, lr=lr, **options)
        self.wd_after_momentum = wd_after_momentum

    def update_group(self, group: Group, params: list[Tensor]) -> None:
        momentum, decay = group["momentum"], group["weight_decay"]
        for param in params:
            dampening = group["dampening"] if "momentum_buffer" in self.state[param] else 0
            with in_float32([param], [self.state_of(param, "momentum_buffer", param.dtype)]) as ([weight], [buffer]):
                (update,) = gradients([param])
                if decay and not self.wd_after_momentum:
                    update = update.add(weight, alpha=decay)
                if momentum:
                    buffer.mul_(momentum).add_(update, alpha=1 - dampening)
                    update = update.add(buffer, alpha=momentum) if group["nesterov"] else buffer
                if decay and self.wd_after_momentum:
                    update = update.add(weight, alpha=decay)
                weight.sub_(update, alpha=float(group["lr"]))
