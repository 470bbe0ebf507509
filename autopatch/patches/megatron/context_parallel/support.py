"""Finds what prevents splitting a block's sequence: each layer must be token-wise, or attention that we can split."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any

_KNOWN = (
    "autopatch.", "megatron.core.transformer.", "megatron.core.tensor_parallel.", "megatron.core.fusions.",
    "megatron.core.extensions.transformer_engine", "transformer_engine.", "apex.normalization.",
    "megatron.core.models.common.embeddings.", "torch.distributed.fsdp", "megatron.core.ops.norm.",
    "megatron.core.extensions.te_cuda_graphs",
)  # fmt: skip
_KNOWN_IN_TORCH = (
    "Module", "ModuleList", "ModuleDict", "Sequential", "Identity", "Linear", "LayerNorm", "RMSNorm", "Dropout",
    "_DropoutNd", "GELU", "SiLU", "ReLU", "Sigmoid", "Tanh",
)  # fmt: skip
_NOT_COMPUTING = ("__init__", "extra_repr", "reset_parameters", "state_dict", "sharded_state_dict", "backward_dw")


def foreign_code(kind: type) -> str | None:
    """Returns the name of a method that the class gets from unknown code, which may mix tokens, or None."""
    for base in kind.__mro__:
        if base.__module__ in sys.stdlib_module_names:
            continue
        in_torch = base.__module__.startswith("torch.nn.modules.") and base.__name__ in _KNOWN_IN_TORCH
        if not (in_torch or base.__module__.startswith(_KNOWN)):
            methods = [name for name, item in vars(base).items() if inspect.isfunction(item)]
            if methods := [name for name in methods if name not in _NOT_COMPUTING]:
                return f"{base.__name__}.{'forward' if 'forward' in methods else methods[0]}"
    return None


def obstacles(block: Any) -> Iterator[str]:
    """Yields each reason why the block's sequence cannot be split."""
    from megatron.core.transformer.attention import Attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    config = block.config
    for switch in ("fp8", "fp4", "moe_pad_expert_input_to_capacity"):
        if getattr(config, switch, None):
            yield f"{switch} is set"
    if getattr(config, "cuda_graph_impl", "none") != "none":
        yield "cuda_graph_impl is set"
    if config.multi_latent_attention and config.apply_rope_fusion:
        yield "apply_rope_fusion is set for latent attention"
    for name, module in block.named_modules():
        # Megatron's sequence parallelism already assumes that a norm is token-wise.
        if not name or any(part.endswith("layernorm") for part in name.split(".")):
            continue
        if method := foreign_code(type(module)):
            yield f"{name} runs {method}, which may mix tokens"
        elif "forward" in vars(module):
            yield f"{name} has had its forward replaced"
        elif isinstance(module, Attention):
            core = module.core_attention
            if not isinstance(core, DotProductAttention):
                yield f"{name} attends with {type(core).__module__}.{type(core).__name__}"
            elif core.attention_type == "cross" and _depends_on_position(core):
                yield f"{name} is cross-attention with a window or a causal mask type"


def _depends_on_position(core: Any) -> bool:
    return "causal" in core.attn_mask_type.name or core.scale_mask_softmax.window_size is not None


def hooked_parts(block: Any) -> Iterator[str]:
    """Yields the names of the block's submodules on which the script has a forward hook."""
    for name, module in block.named_modules():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        hook_modules = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
        if name and any(
            not hook_module.startswith(("megatron.", "torch.", "autopatch.")) for hook_module in hook_modules
        ):
            yield name
