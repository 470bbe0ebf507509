"""Identifies the active saved-tensor hooks, by which activation checkpointing intercepts what autograd saves."""

from __future__ import annotations

import torch

_innermost = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # from torch 2.8 on


def pack_hook() -> object:
    """Returns the innermost pack hook, or None if there is none or torch is too old to show it."""
    return (_innermost(True) or [None])[0] if _innermost else None


def hooks() -> object:
    """Returns a value that is equal in two places if the same saved-tensor hooks are active in both."""
    if _innermost:
        return id(pack_hook())
    try:  # before torch 2.8, one can only learn whether there are any
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def has_hooks() -> bool:
    return hooks() not in (False, id(None))
