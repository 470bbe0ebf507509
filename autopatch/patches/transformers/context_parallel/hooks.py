"""Finds the script's own module hooks. One on a layer gets whole tensors, but one inside a layer would see a shard."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

_LIBRARIES = ("transformers.", "torch.", "accelerate.", "peft.", "deepspeed.", "autopatch.")
_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
EVERYWHERE = "*"  # in place of a module's name, for a global hook


def _has_script_hook(tables: Iterable[dict[int, Any]]) -> bool:
    hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    # torch wraps some hooks, but the wrapper keeps the hook's __module__.
    return any(not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES) for hook in hooks)


def hooked_modules(model: nn.Module) -> list[str]:
    """Returns the names of the modules on which the script has a hook, and ``EVERYWHERE`` if it has a global one."""
    found = [
        name for name, part in model.named_modules() if _has_script_hook(vars(part)[f"_{kind}"] for kind in _KINDS)
    ]
    is_global = _has_script_hook(getattr(nn.modules.module, f"_global_{kind}") for kind in _KINDS)
    return found + [EVERYWHERE] * is_global
