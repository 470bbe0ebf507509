"""Recomputes norms' outputs in backward to save memory, with Megatron's own ``CheckpointWithoutOutput``."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.megatron import memory, settings
from autopatch.patches.memory.levels import Level

_RULE = "megatron-memory.recompute-norm"


def choose_layers(original: Function) -> Function:
    @wraps(original)
    def _build_layers(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if settings.switch("recompute_norm", self.config, _RULE):
            for layer in _chosen(self):
                _turn_on(layer)

    return _build_layers


def _chosen(block: Any) -> list[Any]:
    config = block.config
    count = settings.value("recompute_norm_num_layers", config)
    if type(count) is not int or count < -1:
        raise context.refusal(_RULE, f"recompute_norm_num_layers must be a count, or -1 for all, not {count!r}.")
    layers = [] if memory.level() == Level.layer else list(block.layers)  # which keeps no norm's output either
    if config.recompute_granularity == "full":  # fully recomputed layers save no activations anyway
        layers = layers[config.recompute_num_layers :] if config.recompute_method == "block" else []
    layers = [layer for layer in layers if not getattr(layer, "is_noop", False)]
    return layers if count == -1 else layers[:count]


def _turn_on(layer: Any) -> None:
    from megatron.core.transformer.identity_op import IdentityOp

    if not hasattr(layer, "recompute_input_layernorm"):
        raise context.refusal(_RULE, f"recompute_norm is set, and {type(layer).__name__} cannot recompute its norms.")
    if layer.config.fp8 or getattr(layer.config, "fp4", None):
        raise context.refusal(_RULE, 'with fp8 or fp4, use recompute_modules=["layernorm"], not recompute_norm.')
    layer.recompute_input_layernorm = not isinstance(layer.input_layernorm, IdentityOp)
    layer.recompute_pre_mlp_layernorm = not isinstance(layer.pre_mlp_layernorm, IdentityOp)
    recomputed = set(layer.mlp.modules()) if memory.level() == Level.mlp else ()
    for module in layer.modules():
        if (
            hasattr(type(module), "recompute_norm") and module not in recomputed
        ):  # a norm that is part of a linear layer
            module.recompute_norm = True


def fp8_only_with_transformer_engine(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, fp8: Any = False, *args: Any, **kwargs: Any) -> None:
        from megatron.core.tensor_parallel import random

        original(self, fp8, *args, **kwargs)
        self.fp8 = self.fp8 and random.HAVE_TE

    return __init__


def after_frozen_layers(original: Function) -> Function:
    """Makes a checkpoint's first tensor input require a gradient if none does, or the norm's weights would get none."""

    @wraps(original)
    def checkpoint(self: Any, run_function: Function, *args: Any, **kwargs: Any) -> Any:
        tensors = [argument for argument in args if isinstance(argument, torch.Tensor)]
        if torch.is_grad_enabled() and tensors and not any(tensor.requires_grad for tensor in tensors):
            args = tuple(
                argument.detach().requires_grad_() if argument is tensors[0] else argument for argument in args
            )
        return original(self, run_function, *args, **kwargs)

    return checkpoint
