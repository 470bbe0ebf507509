"""Rounds Adam's moments to bfloat16 after each step, as MindSpeed-LLM's --o2-optimizer does."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches.megatron.mindspeed.parsing import features


def with_rounded_moments(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(self, optimizer, *args, **kwargs)
        if "rounded_moments" in features and optimizer is not None:
            optimizer.register_step_post_hook(_round)

    return __init__


def _round(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # They stay float32 tensors, which is what Megatron's checkpoints of the optimizer expect.
    for state in optimizer.state.values():
        for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
            state[name].copy_(state[name].bfloat16())
