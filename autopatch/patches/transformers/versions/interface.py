"""Finds the attention functions that a model does not get from ``AttentionInterface.get_interface``.

That method came with transformers 5.1. Before it, a layer indexes the registry, or calls the
``eager_attention_forward`` of its own module.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import wraps
from typing import Any

from torch import nn

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.fusing import layers
from autopatch.patches.transformers import versions
from autopatch.patches.transformers.versions import inline
from autopatch.patches.transformers.versions.inline import Route


def in_registry(getitem: Function, rule: str, route: Route) -> Function:
    """Wraps ``AttentionInterface.__getitem__``, so that each function that it returns goes through ``route``."""
    _skip_if_disabled(rule)

    @wraps(getitem)
    def __getitem__(self: Any, key: Any) -> Any:
        return route(getitem(self, key), False)

    return __getitem__


def in_every_model(post_init: Function, rule: str, route: Route) -> Function:
    """Wraps ``post_init``, so that eager functions and attention inside a ``forward`` go through ``route``."""
    _skip_if_disabled(rule)

    def visit(layer: nn.Module) -> None:
        if (forward := _attention_forward(type(layer))) is None:
            return
        methods = [forward, *_methods(type(layer))]
        names = {name for method in methods for name in method.__code__.co_names}
        if "ALL_ATTENTION_FUNCTIONS" not in names:
            if any("softmax" in name.lower() or name == "scaled_dot_product_attention" for name in names):
                inline.watch(type(layer), rule, route)
        elif versions.is_before(5, 1):
            for method in methods:
                for name in method.__code__.co_names:
                    _wrap_eager(method.__globals__, name, rule, route)

    return layers.for_each_layer(post_init, rule, visit)


def _skip_if_disabled(rule: str) -> None:
    """Skips this patch if the main attention rule is off, so that one name turns attention off on every release."""
    if reason := context.why_off(rule):
        context.skip(f'it is a part of "{rule}", which is {reason}')


def _attention_forward(cls: type[nn.Module]) -> Any:
    """Returns the class's unwrapped ``forward``, or None for a whole model and for torch's own layers."""
    forward = inspect.unwrap(cls.forward)
    is_own = inspect.isfunction(forward) and not (forward.__module__ or "").startswith("torch.")
    return forward if is_own and not hasattr(cls, "post_init") else None


def _methods(cls: type) -> Iterator[Any]:
    for base in cls.__mro__:
        if not base.__module__.startswith("torch."):
            functions = (inspect.unwrap(value) for value in vars(base).values() if inspect.isfunction(value))
            yield from filter(inspect.isfunction, functions)


def _wrap_eager(names: dict[str, Any], name: str, rule: str, route: Route) -> None:
    function: Any = names.get(name)
    if not name.endswith("eager_attention_forward") or not layers.lacks(function, rule):
        return

    def routed(*args: Any, **kwargs: Any) -> Any:
        return route(function, True)(*args, **kwargs)

    context.assign_entry(names, name, layers.looking_like(function, routed, rule))
