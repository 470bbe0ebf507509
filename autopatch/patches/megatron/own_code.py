"""Tells Megatron's own code from a script's, which a patch must neither bypass nor show anything but stock values."""

from __future__ import annotations

from typing import Any

from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The hooks of data-parallel wrappers fetch weights and reduce gradients, and autopatch's own treat each token alike.
_HARMLESS_HOOKS = (
    "megatron.core.distributed.",
    "torch.distributed.fsdp.",
    "torch.distributed._composable.fsdp.",
    "autopatch.",
)


def is_megatrons(function: Any) -> bool:
    """Says whether a function is Megatron's own, under no wrappers but torch's and the built-in rules'."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]  # wraps does not copy this
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return bool(package == "megatron")
    is_built_in = getattr(getattr(function, "_autopatch_rule", None), "built_in", True)
    return package in ("megatron", "torch", "autopatch") and is_built_in and is_megatrons(inner)


def replaced(module: nn.Module, *methods: str) -> str:
    """Returns the first of these methods that the module has, and not from Megatron, or ""."""
    kind = type(module)
    for name in methods:
        if name in vars(module) or (hasattr(kind, name) and not is_megatrons(getattr(kind, name))):
            return name
    return ""


def is_hooked(module: nn.Module) -> bool:
    """Says whether a hook of the script's sees the module's inputs, its outputs or their gradients."""
    tables = [vars(module)[name] for name in _HOOKS] + [vars(nn.modules.module)[f"_global{name}"] for name in _HOOKS]
    hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    return any(not (getattr(hook, "__module__", None) or "").startswith(_HARMLESS_HOOKS) for hook in hooks)
