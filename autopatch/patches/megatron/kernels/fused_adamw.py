"""Runs the AdamW that Megatron takes from torch on torch's fused kernel.

The optimizer is fused only for the length of a step. Between steps its groups and its step counts are those of the
unfused one, so that checkpoints do not change and saving them reads no count from the device.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels import devices
from autopatch.patches import context

_RULE = "kernels-megatron.adamw"
_DEFAULTS = {
    "fused": None, "foreach": None, "capturable": False, "differentiable": False, "amsgrad": False, "maximize": False,
}  # fmt: skip
_CHECKED_ELEMENTS = 4096


def in_every_optimizer(original: Function) -> Function:
    @wraps(original)
    def get_megatron_optimizer(*args: Any, **kwargs: Any) -> Any:
        optimizer = original(*args, **kwargs)
        for part in getattr(optimizer, "chained_optimizers", [optimizer]):
            inner: Any = getattr(part, "optimizer", None)
            if type(inner) is torch.optim.AdamW:
                inner.step = MethodType(_step, inner)  # type: ignore[method-assign]
        return optimizer

    return get_megatron_optimizer


def _step(optimizer: Any, closure: Function | None = None) -> Any:
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    reason = "it was given a closure" if closure else _why_not_fused(optimizer, parameters)
    outcomes.count_layer(_RULE, "AdamW", reason)
    if reason:
        return type(optimizer).step(optimizer, closure)
    with _fused(optimizer, parameters):
        return type(optimizer).step(optimizer)


def _why_not_fused(optimizer: Any, parameters: list[Tensor]) -> str:
    """Says why this step cannot use the fused kernel, or returns ""."""
    groups = optimizer.param_groups
    if any(group.get(name, default) != default for group in groups for name, default in _DEFAULTS.items()):
        return "the script has chosen how it runs"
    if any(isinstance(number, Tensor) for group in groups for number in (group["lr"], *group["betas"])):
        return "its learning rate or a beta is a tensor"
    if not all(_is_fusable(parameter) and _is_fusable(parameter.grad) for parameter in parameters):
        return "a parameter or gradient is not a plain, contiguous float32 tensor"
    if len({parameter.device for parameter in parameters}) != 1 or parameters[0].is_cpu:
        return "its gradients are not all on one accelerator"
    group = next(group for group in groups if any(parameter is parameters[0] for parameter in group["params"]))
    first: Any = parameters[0]  # its grad is not None
    sample = [tensor.detach().view(-1)[:_CHECKED_ELEMENTS] for tensor in (first, first.grad)]
    settings = {name: group[name] for name in ("betas", "eps", "weight_decay")}
    fused_and_unfused = partial(_two_steps, True), partial(_two_steps, False)
    return "" if context.passes_check(_RULE, *fused_and_unfused, tuple(sample), settings) else "it failed --check"


def _is_fusable(tensor: Any) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return bool(is_plain and tensor.dtype == torch.float32 and tensor.numel() and tensor.is_contiguous())


def _two_steps(fused: bool, values: Tensor, gradient: Tensor, **settings: Any) -> Tensor:
    """Returns the weights after two AdamW steps, for ``--check`` to compare."""
    parameter = values.clone()
    # The learning rate is large, so that rounding the weights cannot hide the update.
    trial = torch.optim.AdamW([parameter], lr=0.5, fused=fused, **settings)
    for parameter.grad in (gradient.clone(), gradient.flip(0)):
        trial.step()
    return parameter


@contextmanager
def _fused(optimizer: Any, parameters: list[Tensor]) -> Iterator[None]:
    """Makes the optimizer fused inside the block, with its step counts on the device, and then restores both."""
    states = [optimizer.state[parameter] for parameter in parameters]
    steps = torch.stack([state["step"].float().cpu() if state else torch.zeros((), device="cpu") for state in states])
    for state, step in zip(states, devices.from_host(steps, parameters[0].device).unbind(), strict=True):
        if state:  # torch fills an empty one itself
            state["step"] = step
    choices = [group.get("fused") for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["fused"] = True
    try:
        yield
        steps = steps + 1
    finally:
        for group, choice in zip(optimizer.param_groups, choices, strict=True):
            group["fused"] = choice
        for state, step in zip(states, steps.unbind(), strict=True):
            if state:
                state["step"] = step.clone()
