"""Wraps each model's own copies of the mixer functions, and sends their calls where the current scope needs them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.patches import context, whole
from autopatch.patches.fusing import layers
from autopatch.patches.transformers.context_parallel import scope
from autopatch.patches.transformers.context_parallel.attention import ShardScope
from autopatch.patches.transformers.context_parallel.mixers import RULE, dry_run, shards
from autopatch.patches.transformers.context_parallel.mixers.calls import MIXERS, Call
from autopatch.patches.transformers.context_parallel.proof import DryRunScope
from autopatch.patches.transformers.context_parallel.tokens import map_tensors

_MASKING = "apply_mask_to_padding_states"


def in_every_model(post_init: Function) -> Function:
    """Wraps ``PreTrainedModel.post_init``, to wrap the functions in the Python modules that define the model."""

    @wraps(post_init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for name in {base.__module__ for kind in set(map(type, self.modules())) for base in kind.__mro__}:
            if (source := sys.modules.get(name)) is not None:
                _wrap_in(source, _MASKING, _masking)
                for function_name in MIXERS:
                    _wrap_in(source, function_name, partial(_mixing, function_name))
        return post_init(self, *args, **kwargs)

    return wrapper


def _wrap_in(source: ModuleType, name: str, wrap: Callable[[Function], Function]) -> None:
    owner: object = source
    function: Any = vars(source).get(name)
    if isinstance(function, nn.Module):  # the package kernels has made it a module, whose type pickle looks up here
        owner, name, function = function, "forward", function.forward
    if layers.lacks(getattr(function, "__func__", function), RULE):
        uncompiled = torch.compiler.disable(wrap(function))  # compiled code does not see the scope

        def routed(*args: Any, **kwargs: Any) -> Any:
            return uncompiled(*args, **kwargs)

        context.assign(owner, name, layers.looking_like(function, routed, RULE))


def _mixing(name: str, original: Function) -> Function:
    shard_shapes: set[torch.Size] = set()

    def mix(*args: Any, **kwargs: Any) -> Any:
        active, call = scope.current(), Call.of(name, original, args, kwargs)
        shape = getattr(call.arguments.first, "shape", None)
        if isinstance(active, DryRunScope | ShardScope):
            active.attention_calls += 1  # so that a layer which later bypasses this wrapper is caught
            with scope.Scope().entered():  # one mixer function that calls another has all that it needs already
                if isinstance(active, DryRunScope):
                    return dry_run.placeholder(active, call)
                shard_shapes.add(call.arguments.first.shape)
                return shards.across_ranks(active, call)
        if active is None and torch._C._current_graph_task_id() != -1 and shape in shard_shapes:
            raise context.refusal(
                RULE,
                f"{name} is being recomputed by other means than torch.utils.checkpoint.checkpoint, and would see "
                "only its own shard. Use that function, or gradient_checkpointing_enable().",
            )
        # It reads every token, perhaps in a kernel that needs a tensor's memory.
        return call.arguments.edited(lambda _name, value: map_tensors(whole.gathered, value)).pass_to(original)

    return mix


def _masking(original: Function) -> Function:
    """Gives the function that zeroes padding its layer's share of the mask. The dry run follows what it does."""

    def apply_mask(*args: Any, **kwargs: Any) -> Any:
        active = scope.current()
        if len(args) == 2 and isinstance(args[1], Tensor):
            if isinstance(active, DryRunScope):
                args = args[0], dry_run.padding_mask(active, args[1])
            elif isinstance(active, ShardScope):
                args = args[0], shards.padding_mask(active, args[1])
        return original(*args, **kwargs)

    return apply_mask
