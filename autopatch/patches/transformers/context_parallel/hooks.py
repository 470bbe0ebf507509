"""The script's own hooks. One on a layer is given whole tensors; one inside a layer would see a shard."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

_LIBRARIES = ("transformers.", "torch.", "accelerate.", "peft.", "deepspeed.", "autopatch.")
_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
EVERYWHERE = "*"


def _has_scripts(tables: Iterable[dict[int, Any]]) -> bool:
    hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    # torch wraps some hooks, and gives the wrap the hook's own module.
    return any(not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES) for hook in hooks)


def places(model: nn.Module) -> list[str]:
    """The names of the modules that have any."""
    found = [name for name, part in model.named_modules() if _has_scripts(vars(part)[f"_{kind}"] for kind in _KINDS)]
    is_global = _has_scripts(getattr(nn.modules.module, f"_global_{kind}") for kind in _KINDS)
    return found + [EVERYWHERE] * is_global
