"""Identifies the active saved-tensor hooks, by which activation checkpointing intercepts what autograd saves."""

from __future__ import annotations

import torch


def hooks() -> object:
    """Returns a value that is equal in two places if the same saved-tensor hooks are active in both."""
    if innermost := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return id((innermost(True) or [None])[0])
    try:  # before torch 2.8, one can only learn whether there are any
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def has_hooks() -> bool:
    return hooks() not in (False, id(None))
