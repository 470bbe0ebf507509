"""Gives the layers of every transformers model the settings ``recompute`` and ``offload``."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from contextvars import ContextVar
from copy import copy
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.fusing import layers as wrappers
from autopatch.patches.memory import layers, levels
from autopatch.patches.memory.levels import Level
from autopatch.patches.memory.library import Library
from autopatch.patches.transformers import parts, versions

RULE = "memory.transformers"
_MIXES_TOKENS = re.compile("mask|cache|past|position")  # in the names of an attention module's arguments
_UNFILLED = "_autopatch_left_out"
_APPENDING_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
# Whether the running model's KV cache is only there because the config has use_cache=True. None outside a model.
_cache_is_unasked: ContextVar[bool | None] = ContextVar("cache is unasked", default=None)


class _Transformers(Library):
    rule, token_dim = RULE, 1

    def is_cache(self, value: Any) -> bool:
        return parts.is_cache(value)

    def argument(self, value: Any) -> Any:
        """Leaves out a cache that nobody has asked for, as transformers' own checkpointing does."""
        if not parts.is_cache(value) or not (_cache_is_unasked.get() or _UNFILLED in vars(value)):
            return value
        vars(value)[_UNFILLED] = True
        return None

    def copy_of(self, argument: Any) -> Any:
        if not parts.is_cache(argument):
            return super().copy_of(argument)
        cache = copy(argument)
        vars(cache)["layers"] = [copy(layer) for layer in argument.layers]
        return cache

    def why_not_twice(self, _module: nn.Module, arguments: list[Any]) -> str:
        for cache in filter(parts.is_cache, arguments):
            kinds = {type(layer).__name__ for layer in vars(cache).get("layers", ())}
            is_plain = type(cache).__name__ == "DynamicCache" and not getattr(cache, "offloading", False)
            if not is_plain or kinds.difference(_APPENDING_CACHE_LAYERS):
                return f"it would update its {type(cache).__name__} twice"
        return ""


def in_every_model(post_init: Function) -> Function:
    @wraps(post_init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = post_init(self, *args, **kwargs)  # first, so that these wrappers go around those of the kernels
        choice = levels.choose(RULE, context.chosen_setting("recompute"), context.setting("offload"))
        if choice.level or choice.offload:
            _visit(self, _Transformers(choice))
        return result

    return wrapper


def _visit(model: nn.Module, library: _Transformers) -> None:
    choice, found = library.choice, parts.layers_of(model)
    if (choice.is_asked_for or choice.offload) and not parts.has_layers(model):
        context.warn(f"{type(model).__name__} has no transformer layers, so recompute and offload do nothing for it.")
    for layer in found:
        _wrap_layer(type(layer), library)
        for mlp in _mlps_of(layer) if choice.level >= Level.mlp else ():
            from autopatch.patches.memory import mlps  # the default level need not import its tracker

            wrappers.wrap_method(type(mlp), "forward", RULE, partial(mlps.wrap, library))
    if choice.level == Level.layer:
        wrappers.wrap_method(type(model), "forward", RULE, _wrap_model)


def _wrap_layer(cls: type[nn.Module], library: Library) -> None:
    """Wraps a layer's ``forward`` inside transformers' checkpointing, which acts only as the outermost wrapper."""
    forward, cell = cls.forward, None
    while inspect.isfunction(forward) and forward.__code__.co_name == "forward_with_checkpointing":
        assert forward.__closure__ is not None
        cell = forward.__closure__[forward.__code__.co_freevars.index("forward")]
        forward = cell.cell_contents
    if cell is None:
        wrappers.wrap_method(cls, "forward", RULE, partial(layers.wrap, library))
    elif wrappers.lacks(forward, RULE):
        context.assign_cell(cell, layers.wrap(library, forward))


def _mlps_of(parent: nn.Module) -> Iterator[nn.Module]:
    """Yields a layer's children that have two weight matrices or more, and take no mask, cache or positions."""
    for child in parent.children():
        if isinstance(child, nn.ModuleList):
            yield from _mlps_of(child)
        elif sum(len(getattr(weight, "ds_shape", weight.shape)) > 1 for weight in child.parameters()) > 1:
            is_python = not isinstance(child, torch.jit.ScriptModule)
            if is_python and not any(map(_MIXES_TOKENS.search, inspect.signature(child.forward).parameters)):
                yield child


def _wrap_model(original: Function) -> Function:
    names = list(inspect.signature(original).parameters)[1:]

    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(model, *args, **kwargs)
        given = dict(zip(names, args, strict=False), **kwargs)
        caches = [value for value in given.values() if parts.is_cache(value)]
        is_inner = _cache_is_unasked.get() is not None
        if not is_inner and any(_UNFILLED in vars(cache) for cache in caches):
            cause = "this cache is empty, as the call that made it had recompute=layer. Give that call use_cache=True."
            raise context.refusal(RULE, cause)
        if is_inner:
            # A model may make a cache of its own for another, such as a prefix.
            is_unasked = _cache_is_unasked.get() and all(_UNFILLED in vars(cache) for cache in caches)
        else:
            is_training = torch.is_grad_enabled() and (model.training or given.get("labels") is not None)
            is_asked = caches or given.get("use_cache") or given.get("past_key_values") is not None
            is_unasked = is_training and not is_asked and not versions.shares_kv_through_cache(model)
        token = _cache_is_unasked.set(bool(is_unasked))
        try:
            return original(model, *args, **kwargs)
        finally:
            _cache_is_unasked.reset(token)

    return wrappers.looking_like(original, forward, RULE)
