"""Finds the layers of a transformers model, and the KV cache among a call's arguments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Returns the model's own transformer layers, without those of a model nested in it.

    They are its ``GradientCheckpointingLayer``s. If it has neither those nor a nested model, they are the entries of
    its ``ModuleList``s that have children.
    """
    from transformers import GradientCheckpointingLayer, PreTrainedModel

    def find(parent: nn.Module, by_class: bool) -> Iterator[nn.Module]:
        for child in parent.children():
            is_listed = isinstance(parent, nn.ModuleList) and next(child.children(), None) is not None
            if isinstance(child, GradientCheckpointingLayer) if by_class else is_listed:
                yield child
            elif not isinstance(child, PreTrainedModel):
                yield from find(child, by_class)

    found = list(find(model, True))
    if not found and not any(isinstance(part, PreTrainedModel) for part in model.modules() if part is not model):
        found = list(find(model, False))
    return list(dict.fromkeys(found))


def has_layers(model: nn.Module) -> bool:
    """Says whether the model, or a model nested in it, has transformer layers."""
    from transformers import PreTrainedModel

    return any(isinstance(part, PreTrainedModel) and layers_of(part) for part in model.modules())


def is_cache(value: Any) -> bool:
    from transformers import Cache

    kind = type(value)
    # In older releases, the caches of hybrid models do not derive from Cache.
    is_legacy = kind.__name__.endswith("Cache") and kind.__module__.startswith("transformers")
    return is_legacy or isinstance(value, Cache)
