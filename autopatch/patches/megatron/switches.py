"""Handles config switches whose CUDA extension is missing: those for speed are turned off, and the others raise."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.megatron import extensions

_WEIGHT_GRADIENTS = "fused_weight_gradient_mlp_cuda"

# Megatron has a plain path with the same result for each of these.
_FOR_SPEED = {
    "masked_softmax_fusion": "scaled_masked_softmax_cuda",
    "gradient_accumulation_fusion": _WEIGHT_GRADIENTS,
    "defer_embedding_wgrad_compute": _WEIGHT_GRADIENTS,
    "apply_rope_fusion": extensions.TE,
    "fused_single_qkv_rope": extensions.TE,
    "moe_permute_fusion": extensions.TE,
    "moe_router_fusion": extensions.TE,
    "use_te_activation_func": extensions.TE,
    "tp_comm_overlap": extensions.TE,
    "delay_wgrad_compute": extensions.TE,
    "flash_decode": "flash_attn",
}
# These change the numbers or the memory, so doing without them is the user's decision.
_NEED_TRANSFORMER_ENGINE = (
    "fp8", "fp4", "qk_clip", "log_max_attention_logit", "cpu_offloading", "fine_grained_activation_offloading",
    "batch_invariant_mode",
)  # fmt: skip


def _fall_back(config: Any) -> None:
    for switch, extension in _FOR_SPEED.items():
        if getattr(config, switch, False) and not extensions.works(extension):
            _turn_off(config, switch, extension)
    if getattr(config, "use_ring_exchange_p2p", False) and not hasattr(torch.distributed, "ring_exchange"):
        _turn_off(config, "use_ring_exchange_p2p", "a torch with ring_exchange")
    # It does not fall back to the "native" fusion, which rounds every gradient to bf16.
    fuses_loss = getattr(config, "cross_entropy_loss_fusion", False)
    if (
        fuses_loss
        and getattr(config, "cross_entropy_fusion_impl", None) == "te"
        and not extensions.works(extensions.TE)
    ):
        _turn_off(config, "cross_entropy_loss_fusion", extensions.TE)


def _turn_off(config: Any, switch: str, needs: str) -> None:
    setattr(config, switch, False)
    context.note(f"{switch} is turned off: it needs {needs}")


def _obstacle(config: Any) -> tuple[str, str] | None:
    """Returns the name of a setting that cannot work here and the reason, or None."""
    for switch in _NEED_TRANSFORMER_ENGINE:
        if getattr(config, switch, None) and not extensions.works(extensions.TE):
            return switch, "needs Transformer Engine, which cannot run here"
    if getattr(config, "transformer_impl", None) == "inference_optimized" and not extensions.works(extensions.TE):
        return "transformer_impl", "needs Transformer Engine, which cannot run here"
    if context.device() != "cuda":
        if getattr(config, "num_moe_experts", None) and config.moe_token_dispatcher_type == "flex":
            return "moe_token_dispatcher_type", 'needs DeepEP, which is for CUDA only ("alltoall" is not)'
        if getattr(config, "cuda_graph_impl", "none") != "none" and context.device() == "cpu":
            return "cuda_graph_impl", "needs CUDA graphs, and the device is cpu"
    return None


def _adjust_or_refuse(config: Any) -> None:
    _fall_back(config)
    if obstacle := _obstacle(config):
        switch, cause = obstacle
        given = f"{switch}={getattr(config, switch)!r}"
        raise context.refusal("megatron-fallbacks.switches", f"{given} {cause}. Change that setting.")


def before_validation(original: Function) -> Function:
    @wraps(original)
    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> None:
        _adjust_or_refuse(self)
        original(self, *args, **kwargs)

    return __post_init__


def before_building(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _adjust_or_refuse(self.config)

    return __init__
