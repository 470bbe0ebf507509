"""Fixes ``HybridDeviceOptimizer``, Megatron's optimizer on the host, for torch's AdamW and for float32 parameters.

It steps "inner" float32 copies of the parameters, with one AdamW on the host and another for those left on the device.
"""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context


def is_over_torch_adam(optimizer: Any) -> bool:
    """Says whether this is a ``HybridDeviceOptimizer`` of which every part is torch's AdamW."""
    parts = getattr(optimizer, "sub_optimizers", None)
    return parts is not None and all(isinstance(part, torch.optim.AdamW) for part in parts)


def with_detached_shards(original: Function) -> Function:
    """Detaches the shards of float32 parameters, as Megatron does with those of the other dtypes."""

    @wraps(original)
    def _build_model_and_main_param_groups(
        cls: Any, gbuf_ranges: Any, param_gbuf_map: Any, opt_group_ranges: Any, config: Any
    ) -> Any:
        result = _, _, _, float32_shards, _ = original(cls, gbuf_ranges, param_gbuf_map, opt_group_ranges, config)
        if config.optimizer_cpu_offload:
            for shards, group_range in zip(float32_shards, opt_group_ranges, strict=True):
                shards[:] = group_range["orig_group"]["params"][: len(shards)] = [_detached(one) for one in shards]
        return result

    return _build_model_and_main_param_groups


def _detached(shard: torch.Tensor) -> torch.Tensor:
    leaf = shard.detach()
    vars(leaf).update(vars(shard))  # Megatron's marks, such as tensor_model_parallel
    return leaf


def refuse_float16_gradients(original: Function) -> Function:
    """Raises if the loss scale would be divided out of float16 gradients, which flushes the small ones to zero."""

    @wraps(original)
    def __init__(self: Any, optimizer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        original(self, optimizer, config, *args, **kwargs)
        is_half = any(buffer.grad_dtype == torch.float16 for buffer in getattr(self, "buffers", ()))
        if is_half and config.optimizer_cpu_offload and config.use_precision_aware_optimizer:
            raise context.refusal(
                "megatron-offload.float16",
                "--optimizer-cpu-offload cannot take float16 gradients. Add --accumulate-allreduce-grads-in-fp32 "
                "(grad_reduce_in_fp32=True), or use --bf16.",
            )

    return __init__


def with_float32_parameters(original: Function) -> Function:
    """Lists float32 parameters among those with a master copy, as only the listed ones are loaded or get a gradient."""

    @wraps(original)
    def _get_sub_optimizer_param_groups(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = _, _, host_copies, _, masters = original(self, *args, **kwargs)
        if self.param_update_in_fp32:
            for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
                masters.setdefault(parameter, host_copies.get(parameter, parameter))
        return result

    return _get_sub_optimizer_param_groups


def from_current_weights(original: Function) -> Function:
    """Makes the first step start from the weights that the model has by then."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.register_step_pre_hook(_refresh_before_first_step)

    return __init__


@torch.no_grad()
def _refresh_before_first_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    if not optimizer.state:
        optimizer.update_fp32_param_by_new_param()


def without_classes(original: Function) -> Function:
    """Leaves the inner optimizers' classes out of the saved groups. Loading takes them from the optimizer itself."""

    @wraps(original)
    def state_dict(self: Any) -> Any:
        state = original(self)
        for group in state["param_groups"]:
            for name in ("cpu_optimizer_cls", "gpu_optimizer_cls"):
                group.pop(name, None)
        return state

    return state_dict


def create_state(optimizer: Any) -> None:
    """Gives every parameter the state that it has before the first step."""
    _refresh_before_first_step(optimizer, (), {})
    for part in optimizer.sub_optimizers:
        for parameter in (parameter for group in part.param_groups for parameter in group["params"]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            part.state[parameter] = {"step": torch.zeros((), device="cpu"), **moments}
    optimizer._sync_sub_optimizers_state_to_hdo()
    optimizer._move_new_state_to_right_device()


def without_stepping(original: Function) -> Function:
    """Creates the state as zeros. Megatron would take a real step on random gradients, and so change the weights."""

    @wraps(original)
    def dummy_step(self: Any) -> None:
        (create_state if is_over_torch_adam(self) else original)(self)

    return dummy_step


def beside_parameters(original: Function) -> Function:
    """Keeps each state with its inner parameter. Megatron would move that of any torch optimizer to the host."""

    @wraps(original)
    def _move_new_state_to_right_device(self: Any) -> None:
        if not is_over_torch_adam(self):
            return original(self)  # type: ignore[no-any-return]
        for part in self.sub_optimizers:
            for group in part.param_groups:
                for parameter in group["params"]:
                    _move(part.state[parameter], parameter, bool(group.get("fused")))
        return None

    return _move_new_state_to_right_device


def _move(state: dict[str, Any], parameter: torch.Tensor, is_fused: bool) -> None:
    for name, value in state.items():
        if name == "master_param":  # loading has copied it into a new inner parameter
            state[name] = parameter
        elif torch.is_tensor(value):
            state[name] = value.to("cpu" if name == "step" and not is_fused else parameter.device)


@torch.no_grad()
def load_into(parameter: torch.Tensor, state: dict[str, Any], tensors: dict[str, Any]) -> None:
    """Copies a checkpoint's tensors into a parameter and its state, which the inner optimizers share.

    Megatron would replace the state's tensors, after which the host would go on from the weights that it had before.
    """
    for saved, name in (("param", "master_param"), ("exp_avg", "exp_avg"), ("exp_avg_sq", "exp_avg_sq")):
        if saved in tensors:  # the format dp_zero_gather_scatter loads one at a time
            state[name].copy_(tensors[saved])
    if "param" in tensors and parameter.dtype == torch.float32:
        parameter.copy_(tensors["param"])
