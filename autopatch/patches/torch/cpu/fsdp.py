"""Lets FSDP 1 compute on the CPU. It can, but unless it is handed that device it takes the CPU for the host."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches.arguments import editing


def on_the_cpu(original: Function) -> Function:
    return editing(original, device_id=lambda _device: torch.device("cpu"))


def no_check_of_devices(module_states: Any) -> None:
    """Replaces the check that keeps ``sync_module_states`` from broadcasting CPU tensors, which gloo can send."""


def copy_to_host(original: Function) -> Function:
    """Makes a move of the flat parameter a copy, as it is on CUDA. FSDP frees the old storage straight afterwards."""

    @wraps(original)
    def flat_param_to(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.uses_sharded_strategy and not self.is_sharded(self.flat_param):
            self.flat_param.data = self.flat_param.data.clone()
        return original(self, *args, **kwargs)

    return flat_param_to


def copy_gathered_state(original: Function) -> Function:
    """Copies each optimizer statistic out of the buffer that FSDP gathers into, as ``.cpu()`` does on CUDA."""

    @wraps(original)
    def _unflatten_orig_param_states(
        fsdp_param_info: Any, output_states: Any, state_name: str, *args: Any, **kwargs: Any
    ) -> None:
        for states in output_states.values():
            if isinstance(states.get(state_name), torch.Tensor):
                states[state_name] = states[state_name].clone()
        original(fsdp_param_info, output_states, state_name, *args, **kwargs)

    return _unflatten_orig_param_states


def scalar_overflow_flags(original: Function) -> Function:
    """Gives the sharded scaler's overflow flags no dimensions, like the step counts that they are subtracted from."""

    @wraps(original)
    def unscale_(self: Any, optimizer: torch.optim.Optimizer) -> None:
        original(self, optimizer)
        if self.is_enabled():
            flags = self._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
            flags.update({device: flag.reshape(()) for device, flag in flags.items()})

    return unscale_
