"""Makes Megatron's two FSDP wrappers work with the layers and the optimizer that replace Transformer Engine's."""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.arguments import editing
from autopatch.patches.megatron import extensions

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def shard_layers_once(original: Function) -> Function:
    """Keeps FSDP2 from sharding a linear layer whose transformer layer it has sharded already.

    Megatron means the output layer by ``ColumnParallelLinear``. Our Transformer Engine layers are subclasses of it,
    which the real ones are not.
    """
    if extensions.works(extensions.TE):
        return original
    from megatron.core.tensor_parallel import ColumnParallelLinear

    class Matcher(type):
        def __instancecheck__(cls, module: object) -> bool:
            is_ours = any(base.__module__.startswith("autopatch.") for base in type(module).__mro__)
            return isinstance(module, ColumnParallelLinear) and not is_ours

        def __eq__(cls, other: object) -> bool:  # Megatron drops the class from the list for the local spec
            return other is ColumnParallelLinear

        __hash__ = type.__hash__

    stock_only = Matcher("StockColumnParallelLinear", (), {})
    return editing(
        original,
        sub_modules_to_wrap=lambda kinds: {stock_only if kind is ColumnParallelLinear else kind for kind in kinds},
    )


def with_the_ddps_option(original: Function) -> Function:
    """Lets the base class's ``finish_grad_sync``, which has nothing to do, take the option that callers pass."""

    @wraps(original)
    def finish_grad_sync(self: Any, force_all_reduce: bool = False) -> Any:
        if force_all_reduce:
            cause = "FSDP2 keeps only a shard of each gradient, so it cannot force_all_reduce (--save-wgrads-interval)."
            raise context.refusal("megatron-training.torch-fsdp-sync", cause)
        return original(self)

    return finish_grad_sync if "force_all_reduce" not in inspect.signature(original).parameters else original


def summed_then_scaled(original: Function) -> Function:
    """Gives FSDP2 the scaling of ``calculate_per_token_loss``, which expects the sum of the ranks' gradients."""

    @wraps(original)
    def scale_gradients(self: Any, scaling_factor: Any) -> None:
        original(self, scaling_factor)  # does nothing
        if isinstance(self.module, FSDPModule):
            for gradient in (parameter.grad for parameter in self.parameters() if parameter.grad is not None):
                _local(gradient).mul_(scaling_factor * gradient.device_mesh.size())  # FSDP2 has averaged over it

    return scale_gradients


def the_same_shard(original: Function) -> Function:
    """Megatron finds a parameter's shard in a checkpoint by identity, and ``to_local`` makes a new tensor for one."""
    return wraps(original)(lambda tensor: _local(tensor))


class _LoadedInPlace:
    """Megatron's optimizer while FSDP2 loads its tensors in place, which leaves only Adam's step count to restore."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def load_state_dict(self, saved: dict[Any, Any]) -> None:
        parts = getattr(self._optimizer, "chained_optimizers", [self._optimizer])
        for index, part in enumerate(parts):
            if not isinstance(part.optimizer, _ADAMS):
                continue
            own = saved if len(parts) == 1 else saved[index]
            own = own.get("optimizer", own)
            # Transformer Engine's Adam counts in the groups.
            step = own["state"].get("common_step", own["param_groups"][0].get("step", 0))
            for state in part.optimizer.state.values():
                state["step"] = float(step)
            part.optimizer.load_state_dict(part.optimizer.state_dict())  # makes each count the tensor that Adam wants


def with_step_counts(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def load_checkpoint(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        if given.get("skip_load_to_model_and_opt") and given["optimizer"] is not None:
            # The model still loads nothing, as the load_state_dict of Megatron's FSDP2 wrapper is empty.
            given.update(skip_load_to_model_and_opt=False, optimizer=_LoadedInPlace(given["optimizer"]))
        return original(*bound.args, **bound.kwargs)

    return load_checkpoint


def state_for_every_parameter(original: Function) -> Function:
    """Gives Adam's state the same keys and step counts on all ranks, before Megatron FSDP saves or loads it.

    A parameter of which a rank holds nothing has no gradient there, so torch's Adam makes no state for it. Saving runs
    a collective for each tensor of the state, and would hang.
    """

    @wraps(original)
    def sharded_param_state_fsdp_dtensor(self: Any, is_loading: bool = False, **kwargs: Any) -> Any:
        if not isinstance(self.optimizer, _ADAMS):
            return original(self, is_loading, **kwargs)
        if is_loading:
            self._init_optimizer_states_with_dummy_values()
        _complete_state(self.optimizer)
        return original(self, False, **kwargs)

    return sharded_param_state_fsdp_dtensor


def _complete_state(optimizer: torch.optim.Optimizer) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    steps = [optimizer.state[p]["step"] for p in parameters if _local(p).numel() and optimizer.state.get(p)]
    step = steps[0] if steps else torch.tensor(0.0)
    for parameter in parameters:
        # Put back in the order of the parameters, which is the same on all ranks.
        state = optimizer.state.pop(parameter, None)
        if not state or not _local(parameter).numel():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            state = {"step": step.clone(), **moments}
        optimizer.state[parameter] = state


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)
