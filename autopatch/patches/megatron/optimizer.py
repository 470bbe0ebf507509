"""Fixes checkpoints of the distributed optimizer over torch's Adam, which keeps a step count for each parameter."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches.arguments import editing
from autopatch.patches.megatron import offload


def _is_over_torch_adam(optimizer: Any) -> bool:
    return isinstance(optimizer.optimizer, (torch.optim.Adam, torch.optim.AdamW)) or _is_offloaded(optimizer)


def _is_offloaded(optimizer: Any) -> bool:
    return offload.is_over_torch_adam(optimizer.optimizer)


def before_the_first_step(original: Function) -> Function:
    """Creates Adam's state if ``state_dict`` is called before the first step, as it is to load a checkpoint."""

    @wraps(original)
    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_offloaded(self) and not self.optimizer.state:
            offload.create_state(self.optimizer)
        elif _is_over_torch_adam(self) and not self.optimizer.state:
            self.init_state_fn(self.optimizer, self.config)
            for state in self.optimizer.state.values():
                state["step"] = torch.tensor(0.0)
        return original(self, *args, **kwargs)

    return state_dict


def separate_step_counts(original: Function) -> Function:
    """Gives each parameter its own step tensor after loading. Adam would advance a shared one once per parameter."""

    @wraps(original)
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if _is_over_torch_adam(self):
            for state in self.optimizer.state.values():
                state["step"] = state["step"].clone()
        return result

    return load_state_dict


def reshardable_by_default(original: Function) -> Function:
    key = "distrib_optim_sharding_type"
    return editing(original, metadata=lambda metadata: {key: "fully_reshardable", **(metadata or {})})


def read_without_step(original: Function) -> Function:
    """Leaves the step count out of a parameter's optimizer state, as Megatron cannot shard a scalar."""

    @wraps(original)
    def get(self: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = original(self, *args, **kwargs)
        if _is_over_torch_adam(self):
            tensors.pop("step", None)
            tensors.pop("master_param", None)  # an offloaded optimizer's copy of "param"
        return tensors

    return get


def write_without_step(original: Function) -> Function:
    """Keeps a parameter's current step count when its moments are loaded."""

    @wraps(original)
    def set_(self: Any, model_param: Any, tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if _is_over_torch_adam(self):
            group, position = self.model_param_group_index_map[model_param]
            parameter = self.optimizer.param_groups[group]["params"][position]
            state = self.optimizer.state[parameter]
            if _is_offloaded(self):
                return offload.load_into(parameter, state, tensors)
            if "step" in state:
                tensors = {**tensors, "step": state["step"]}
        with torch.no_grad():  # in fp32 the optimizer's parameter is a view of the model's
            return original(self, model_param, tensors, *args, **kwargs)

    return set_
