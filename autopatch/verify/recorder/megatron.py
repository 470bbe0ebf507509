"""Records the gradients at each step of a Megatron optimizer: whole, or as the distributed optimizer's shards."""

from __future__ import annotations

from collections.abc import Iterator
from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.verify.recorder import coordinates, steps


def recording(original: Function) -> Function:
    @wraps(original)
    def get_megatron_optimizer(*args: Any, **kwargs: Any) -> Any:
        optimizer = original(*args, **kwargs)
        models, stock_step = args[1] if len(args) > 1 else kwargs["model_chunks"], optimizer.step

        def step(*args: Any, **kwargs: Any) -> Any:
            with steps.recorded(optimizer, _gradients(optimizer, models)):
                return stock_step(*args, **kwargs)

        optimizer.step = step
        return optimizer

    return get_megatron_optimizer


def _gradients(optimizer: Any, models: list[Any]) -> Iterator[steps.Gradient]:
    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    sharding = [part for part in parts if hasattr(part, "model_param_gbuf_map")]
    for number, model in enumerate(models):
        for path, parameter in model.named_parameters():
            values = getattr(parameter, "main_grad", parameter.grad)
            if sharding:  # after the reduce-scatter, only this rank's range is the sum
                owner = next((part for part in sharding if parameter in part.model_param_gbuf_map), None)
                if owner is None:
                    continue
                own = owner._get_model_param_range_map(parameter)["param"]
                values = torch.nn.functional.pad(
                    values.view(-1)[own.start : own.end], (own.start, values.numel() - own.end)
                )
            rank_coordinates = coordinates.of_weights(are_experts=not getattr(parameter, "allreduce", True))
            name = steps.without_wrappers(path) + f" of chunk {number}" * (len(models) > 1)
            yield steps.Gradient(rank_coordinates, name, parameter.numel(), values, is_shard=bool(sharding))
