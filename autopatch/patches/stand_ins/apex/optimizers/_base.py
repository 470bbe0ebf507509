"""What Apex's optimizers share."""

from __future__ import annotations

from typing import Any

from autopatch.patches.float32_updates import Float32Optimizer, Group


class ApexOptimizer(Float32Optimizer):
    def __init__(self, params: Any, set_grad_none: bool, amsgrad: bool = False, **defaults: Any) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} does not support amsgrad=True.")
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool = True) -> None:
        # Without set_grad_none, Apex leaves it to torch, whose default has been None too since torch 2.0.
        super().zero_grad(set_to_none)


def count_step(group: Group) -> int:
    """Returns the number of this step. Apex counts for a whole group, even if a parameter has no gradient."""
    step = group["step"] = int(group.get("step", 0)) + 1
    return step


def bias_corrections(group: Group) -> tuple[float, float]:
    beta1, beta2 = group["betas"]
    return (1 - beta1 ** group["step"], 1 - beta2 ** group["step"]) if group["bias_correction"] else (1.0, 1.0)
