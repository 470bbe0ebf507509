"""Finds the parts of a block that must run whole: those not shown to be token-wise, or split by ``layers``."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

_KNOWN = (
    "autopatch.", "megatron.core.transformer.", "megatron.core.tensor_parallel.", "megatron.core.fusions.",
    "megatron.core.extensions.transformer_engine", "transformer_engine.", "apex.normalization.",
    "megatron.core.models.common.embeddings.", "torch.distributed.fsdp", "megatron.core.ops.norm.",
    "megatron.core.extensions.te_cuda_graphs", "megatron.core.ssm.mamba_block", "megatron.core.ssm.mamba_layer",
    "megatron.core.ssm.mlp_layer",
)  # fmt: skip
_KNOWN_IN_TORCH = (
    "Module", "ModuleList", "ModuleDict", "Sequential", "Identity", "Linear", "LayerNorm", "RMSNorm", "Dropout",
    "_DropoutNd", "GELU", "SiLU", "ReLU", "Sigmoid", "Tanh",
)  # fmt: skip
_NOT_COMPUTING = ("__init__", "extra_repr", "reset_parameters", "state_dict", "sharded_state_dict", "backward_dw")
_LIBRARIES = ("autopatch", "megatron", "torch", "transformer_engine", "apex", "nvtx", "typing_extensions")
_OWN_PACKAGE = "autopatch.patches.megatron.context_parallel."

_LAYERS = ("TransformerLayer", "MambaLayer")
MIXERS = ("GatedDeltaNet", "MambaMixer")
# For each of Megatron's classes, the children that it calls with the tokens in dimension 0 of the first argument.
_IN_A_LAYER = ("self_attention", "cross_attention", "mlp", "mixer", "second", "shortcut")
_SLOTS = {
    **dict.fromkeys(_LAYERS, _IN_A_LAYER),
    **dict.fromkeys(MIXERS, ("in_proj", "out_proj")),
    "Attention": (
        "core_attention", "linear_qkv", "linear_proj", "linear_q_proj", "linear_q_down_proj", "linear_q_up_proj",
        "linear_kv_down_proj", "linear_kv_up_proj",
    ),
    "MLP": ("linear_fc1", "linear_fc2"),
    "MoELayer": ("router", "shared_experts"),
}  # fmt: skip


def is_a(module: Any, *names: str) -> bool:
    """Says whether a module is of one of Megatron's classes. Older releases lack some, and others are slow to load."""
    return any(base.__name__ in names and base.__module__.startswith("megatron.core.") for base in type(module).__mro__)


def is_layer(module: Any) -> bool:
    return is_a(module, *_LAYERS)


def is_block(module: Any) -> bool:
    return is_a(module, "TransformerBlock", "MambaStack")


def is_norm(name: str) -> bool:
    return name.endswith("norm")


def foreign_code(kind: type, *, apart_from: tuple[str, ...] = ()) -> str | None:
    """Returns the name of a method that the class gets from unknown code, which may mix tokens, or None."""
    for base in kind.__mro__:
        is_mixer = base.__name__ in MIXERS and base.__module__.startswith("megatron.core.")
        in_torch = base.__module__.startswith("torch.nn.modules.") and base.__name__ in _KNOWN_IN_TORCH
        if is_mixer or in_torch or base.__module__.startswith(_KNOWN):
            continue
        methods = [name for name in _methods(base) if name not in apart_from]
        if base.__module__ in sys.stdlib_module_names:  # which is "abc" for a subclass of an ABC that type() has made
            methods = [name for name in methods if _is_foreign(vars(base)[name])]
        if methods:
            return f"{base.__name__}.{'forward' if 'forward' in methods else methods[0]}"
    return None


def _methods(kind: type) -> list[str]:
    return [name for name, item in vars(kind).items() if inspect.isfunction(item) and name not in _NOT_COMPUTING]


def _is_foreign(function: Any) -> bool:
    """Says whether a function, or a wrapper around it, is from outside the known libraries."""
    function = getattr(function, "func", function)
    function = getattr(function, "__func__", function)
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__  # wraps copies __module__
    package, inner = home.partition(".")[0], getattr(function, "__wrapped__", None)
    is_known = package in _LIBRARIES or package in sys.stdlib_module_names
    return not is_known or (inner is not None and _is_foreign(inner))


def is_prepared(module: Any) -> bool:
    forward = vars(module).get("forward")
    wrapper = forward.args[0] if isinstance(forward, partial) and forward.args else None  # inside outside_graphs
    return callable(wrapper) and getattr(wrapper, "__module__", "").startswith(_OWN_PACKAGE)


def _uncompiled(module: Any) -> Any:
    """Returns the module inside the wrapper that ``torch.compile`` makes, and any other module as it is."""
    return module._orig_mod if type(module).__module__ == "torch._dynamo.eval_frame" else module


def _has_own_forward(module: Any) -> bool:
    """Says whether the instance's ``forward`` is something else than that of its class, compiled or not."""
    forward = vars(module)["forward"]
    while hasattr(forward, "_torchdynamo_orig_callable") and not _is_foreign(forward):
        forward = forward._torchdynamo_orig_callable
    return bool(forward != MethodType(type(module).forward, module))


def why_own_code_is_unsafe(module: Any) -> str:
    """Says why the module's own code, without its children's, cannot run on a shard, or returns ""."""
    if _uncompiled(module) is not module:  # the module inside is its child
        return ""
    if method := foreign_code(type(module)):
        return f"{method} may mix tokens"
    for base in type(module).__mro__:
        for name in _methods(base) if base.__module__.startswith("megatron.") else ():
            if _is_foreign(vars(base)[name]):
                return f"{base.__name__}.{name} has been patched, and may mix tokens"
    for name, value in vars(module).items():
        if name == "forward" and not is_prepared(module) and _has_own_forward(module):
            return "its forward has been replaced, and may mix tokens"
        is_code = name.endswith("_bda") or (name not in _NOT_COMPUTING and hasattr(type(module), name))
        if is_code and callable(value) and _is_foreign(value):
            return f"its {name} is not Megatron's, and may mix tokens"
    if (dispatcher := vars(module).get("token_dispatcher")) and (method := foreign_code(type(dispatcher))):
        return f"{method} may mix tokens"
    return str(getattr(module, "mixes_tokens", ""))


def why_part_is_whole(module: Any, slot: str) -> str:
    """Says why the module that its parent holds as ``slot`` must run whole, or returns "".

    That is also the case if it has such a child, and calls it in a way that ``slots`` does not know.
    """
    if reason := why_own_code_is_unsafe(module):
        return reason
    if slot == "core_attention" and not is_a(module, "DotProductAttention"):
        return f"{type(module).__name__} is not attention that autopatch can split"
    if _is_cross(module) and _depends_on_position(module.core_attention):
        return "it is cross-attention that may depend on the positions of its queries"
    separate = dict(slots(module))
    for name, child in module.named_children():
        if name in separate or (name == "conv1d" and is_a(module, *MIXERS) and type(child) is nn.Conv1d):
            continue
        for inner_name, inner in child.named_modules(prefix=name):
            if reason := _why_unsafe_inside(inner):
                return f"in its {inner_name}, {reason}"
    return ""


def _why_unsafe_inside(module: Any) -> str:
    """Says why a module that nothing prepares for shards cannot run on one, or returns ""."""
    mixes = is_a(module, "Attention", "Router", *MIXERS) or is_block(module)
    return f"{type(module).__name__} mixes tokens" if mixes else why_own_code_is_unsafe(module)


def _is_cross(module: Any) -> bool:
    return is_a(module, "Attention") and module.attention_type == "cross"


def _depends_on_position(core: Any) -> bool:
    if not is_a(core, "DotProductAttention"):
        return True
    return "causal" in core.attn_mask_type.name or core.scale_mask_softmax.window_size is not None


def slots(module: Any) -> Iterator[tuple[str, Any]]:
    """Yields the children of one of Megatron's modules that can run whole by themselves, with their names."""
    if is_block(module):
        yield from ((f"layers.{index}", _uncompiled(layer)) for index, layer in enumerate(module.layers))
    elif is_a(module, "MultiTokenPredictionBlock", "MultiTokenPredictionLayer"):
        yield from ((name, layer) for name, layer in module.named_modules() if name.endswith("transformer_layer"))
    if _is_cross(module):  # some of its children get the context, which is not split
        return
    names = [name for kind, names in _SLOTS.items() if is_a(module, kind) for name in names]
    if getattr(module, "shared_expert_overlap", False):  # the dispatcher then runs their steps one by one
        names.remove("shared_experts")
    has_norms = is_block(module) or is_a(module, "Attention", *_LAYERS)
    for name, child in module.named_children():
        if (name in names or (has_norms and is_norm(name))) and not _has_own_call(_uncompiled(child)):
            yield name, _uncompiled(child)


def _has_own_call(module: Any) -> bool:
    """Says whether the script's code runs around the module's ``forward``, outside what can be gathered."""
    return _is_foreign(type(module).__call__) or _is_foreign(type(module)._call_impl)


def why_whole(block: Any) -> str:
    """Says why none of a block can run on a shard, or returns "". A subclass's ``forward`` runs outside the split."""
    megatrons = [base for base in type(block).__mro__ if base.__module__.startswith(_KNOWN)]
    added = [name for base in type(block).__mro__ for name in _methods(base) if not hasattr(megatrons[0], name)]
    method = foreign_code(type(block), apart_from=("forward", "__call__", "_build_layers", "set_input_tensor", *added))
    calls = (f"{type(part).__name__}.__call__" for part in (*block.layers, *block.children()) if _has_own_call(part))
    method = method or next(calls, None)
    return f"{method} may mix tokens" if method else ""


def obstacles(block: Any) -> Iterator[str]:
    """Yields each reason why the block's sequence cannot be split, even with parts of it whole."""
    config = block.config
    for switch in ("fp8", "fp4", "moe_pad_expert_input_to_capacity"):
        if getattr(config, switch, None):
            yield f"{switch} is set"
    if getattr(config, "cuda_graph_impl", "none") != "none":
        yield "cuda_graph_impl is set"
    if config.multi_latent_attention and config.apply_rope_fusion:
        yield "apply_rope_fusion is set for latent attention"
    if not is_block(block):  # multi-token prediction, in which only the transformer layers can run whole
        inside = {inner for _, layer in slots(block) if not _has_own_call(layer) for inner in layer.modules()}
        yield from filter(None, (_why_unsafe_inside(module) for module in block.modules() if module not in inside))


def hooked_parts(block: Any) -> Iterator[str]:
    """Yields the names of the block's submodules on which the script has a forward hook."""
    for name, module in block.named_modules():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        hook_modules = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
        if name and any(
            not hook_module.startswith(("megatron.", "torch.", "autopatch.")) for hook_module in hook_modules
        ):
            yield name
