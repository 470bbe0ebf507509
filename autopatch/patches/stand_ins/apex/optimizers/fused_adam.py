"""Apex's Adam, which is AdamW by default and keeps float32 moments for half-precision parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopatch.patches.float32_updates import LATE_STEP, Group, buckets, fused_adam, gradients, in_float32

from ._base import ApexOptimizer, count_step


class FusedAdam(ApexOptimizer):
    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if master_weights and not capturable:
            raise RuntimeError("FusedAdam supports master_weights=True only with capturable=True.")
        lr = torch.as_tensor(lr, dtype=torch.float32) if capturable else lr
        options = {"bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, set_grad_none, amsgrad, lr=lr, **options)
        self.adam_w_mode, self.capturable, self.master_weights = int(adam_w_mode), capturable, master_weights
        # As in Apex, master weights are not saved, and only float16 parameters are updated through them.
        self._masters: dict[Tensor, Tensor] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._masters = {}

    def update_group(self, group: Group, params: list[Tensor]) -> None:
        if not group["params"]:
            return
        count = count_step(group)
        if self.capturable:  # Apex's kernel for CUDA graphs reads the count from a tensor
            group["step"] = torch.tensor([count], dtype=torch.int32)
        step = count if group["bias_correction"] else LATE_STEP
        for bucket in buckets(params):
            moments = [
                [self.state_of(param, name, torch.promote_types(param.dtype, torch.float32)) for param in bucket]
                for name in ("exp_avg", "exp_avg_sq")
            ]
            masters = [self._master_of(param) for param in bucket]
            with in_float32(masters, *moments) as (weights, exp_avgs, exp_avg_sqs):
                fused_adam(weights, gradients(bucket), exp_avgs, exp_avg_sqs, group, step, bool(self.adam_w_mode))
            for param, master in zip(bucket, masters, strict=True):
                if master is not param:
                    param.copy_(master)

    def _master_of(self, param: Tensor) -> Tensor:
        if self.master_weights and param.dtype == torch.float16 and param not in self._masters:
            self._masters[param] = param.float()
        return self._masters.get(param, param)
