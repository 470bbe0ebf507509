"""Gives the layers of every Megatron model the settings ``recompute`` and ``offload``."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels.memory.recipes import Facts
from autopatch.kernels.memory.state import Part
from autopatch.patches import context
from autopatch.patches.fusing import layers as wrappers
from autopatch.patches.memory import layers, levels
from autopatch.patches.memory.levels import Level
from autopatch.patches.memory.library import Library

RULE = "memory.megatron"
_SETTINGS = ("recompute", "offload")
# With these options, a layer has state in Transformer Engine or in Megatron's schedule that a second run would spoil.
_STATEFUL_OPTIONS = (
    "fp8", "fp4", "delay_wgrad_compute", "cpu_offloading", "fine_grained_activation_offloading", "enable_cuda_graph",
    "external_cuda_graph",
)  # fmt: skip
# These flags make a module empty a tensor in forward and refill it in backward, which a recomputed copy would miss.
_DISCARDING_FLAGS = (
    "recompute_input_layernorm", "recompute_pre_mlp_layernorm", "recompute_up_proj", "activation_recompute",
    "recompute_norm",
)  # fmt: skip
_ACTIVATIONS = {  # for each autograd Function, the module and the function that give its output from what it saves
    "GeLUFunction": ("fused_bias_gelu", "bias_gelu"),
    "GeGLUFunction": ("fused_bias_geglu", "geglu"),
    "BiasGeGLUFunction": ("fused_bias_geglu", "bias_geglu"),
    "SwiGLUFunction": ("fused_bias_swiglu", "swiglu"),
    "BiasSwiGLUFunction": ("fused_bias_swiglu", "bias_swiglu"),
    "WeightedSwiGLUFunction": ("fused_bias_swiglu", "weighted_swiglu"),
}


class _Megatron(Library):
    rule, token_dim, can_compile = RULE, 0, False

    def facts(self, layer: Any) -> Facts:
        return Facts(gate_offset=getattr(layer.config, "glu_linear_offset", None), formulas=_formulas())

    def state(self) -> list[Part]:
        from megatron.core.tensor_parallel.random import get_cuda_rng_tracker

        streams = get_cuda_rng_tracker()
        logs = (Part(partial(_copy_of_log, log), partial(_restore_log, log)) for log in _loss_logs())
        return [Part(streams.get_states, lambda states: streams.set_states(dict(states))), *logs]

    def why_not_twice(self, module: Any, arguments: list[Any]) -> str:
        config = module.config
        if option := next((name for name in _STATEFUL_OPTIONS if getattr(config, name, None)), None):
            return f"it has {option} set"
        if getattr(config, "cuda_graph_impl", "none") != "none" or getattr(config, "use_te_rng_tracker", False):
            return "it uses CUDA graphs, or their random generators"
        if any("Inference" in type(argument).__name__ for argument in arguments):
            return "it would update its KV cache twice"
        if any(vars(part).get(flag) for part in module.modules() for flag in _DISCARDING_FLAGS):
            return "recompute_modules recomputes a part of it already"
        return ""

    def may_stop_early(self, module: nn.Module) -> bool:
        # A token dispatcher has state until its last step, and every rank must make all of its collectives.
        return not any("token_dispatcher" in vars(part) for part in module.modules())

    def is_per_token(self, mlp: Any) -> bool:
        """A dry run cannot pass the collectives of tensor parallelism, so only Megatron's own dense MLP is known."""
        from megatron.core.transformer.mlp import MLP

        homes = ("megatron.core.", "autopatch.")
        is_own = type(mlp) is MLP and all(type(part).__module__.startswith(homes) for part in mlp.modules())
        return is_own and not mlp.config.tp_comm_overlap  # whose buffers have the size of a whole sequence


@cache
def _formulas() -> dict[str, Callable[..., Tensor]]:
    def formula(module: str, name: str, *saved: Tensor) -> Any:
        return getattr(sys.modules[f"megatron.core.fusions.{module}"], name)(*saved)

    return {f"{name}Backward": partial(formula, *place) for name, place in _ACTIVATIONS.items()}


def _loss_logs() -> list[dict[str, Any]]:
    """Returns the dicts in which routers and indexers add up their auxiliary losses for the log."""
    routers = sys.modules.get("megatron.core.transformer.moe.moe_utils")
    indexers = sys.modules.get("megatron.core.transformer.experimental_attention_variant.dsa")
    helper = getattr(indexers, "DSAIndexerLossLoggingHelper", None)
    logs = getattr(routers, "_MOE_LAYER_WISE_LOGGING_TRACKER", None), getattr(helper, "tracker", None)
    return [log for log in logs if isinstance(log, dict)]


def _copy_of_log(log: Any) -> Any:
    if isinstance(log, dict):
        return {name: _copy_of_log(value) for name, value in log.items()}
    return log.clone() if isinstance(log, Tensor) else log


def _restore_log(log: dict[str, Any], saved: dict[str, Any]) -> None:
    log.clear()
    log.update(_copy_of_log(saved))


def choice() -> levels.Choice:
    """Returns the settings from ``--set``, or else those that MindSpeed's flags have left in Megatron's arguments."""
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    # The prefix keeps a script's own --recompute or --offload from being taken for these.
    found = ((context.chosen_setting(name), getattr(arguments, f"autopatch_{name}", None)) for name in _SETTINGS)
    return levels.choose(RULE, *(second if first is None else first for first, second in found))


def library() -> Library:
    return _Megatron(choice())


def level() -> Level:
    return Level.none if context.why_off(RULE) else choice().level


def in_every_block(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from megatron.core.transformer.transformer_layer import TransformerLayer

        original(self, *args, **kwargs)
        library = _Megatron(choice())
        if not (library.choice.level or library.choice.offload):
            return
        for layer in self.layers:
            if isinstance(layer, TransformerLayer):
                wrappers.wrap_method(type(layer), "forward", RULE, partial(layers.wrap, library))
                if library.choice.level >= Level.mlp and hasattr(layer.mlp, "config"):
                    from autopatch.patches.memory import mlps  # the default level need not import its tracker

                    wrappers.wrap_method(type(layer.mlp), "forward", RULE, partial(mlps.wrap, library))
            elif library.choice.is_asked_for and not getattr(layer, "is_noop", False):
                context.warn(f"{type(layer).__name__} is no TransformerLayer, so recompute does nothing for it.")

    return __init__
