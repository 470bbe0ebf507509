"""Finds the modules that a model runs around its layers, and keeps them from gathering the sequence."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.parallel.split import Split
from autopatch.patches import whole
from autopatch.patches.transformers import parts
from autopatch.patches.transformers.context_parallel import forwards, scope
from autopatch.patches.transformers.context_parallel.tokens import Arguments

_LIBRARIES = frozenset([
    "transformers", "torch", "peft", "accelerate", "deepspeed", "huggingface_hub", "autopatch", "builtins", "abc",
    "typing", "contextlib",
])  # fmt: skip


def around_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the model and all of its modules, except the layers of it or of a nested model, and their parts."""
    from transformers import PreTrainedModel

    layers: set[nn.Module] = set()

    def walk(module: nn.Module) -> Iterator[nn.Module]:
        layers.update(parts.layers_of(module) if isinstance(module, PreTrainedModel) else ())
        yield module
        for child in module.children():
            yield from () if child in layers else walk(child)

    return list(dict.fromkeys(walk(model)))


def _is_from_library(code: Any) -> bool:
    """Says whether a class, or a function and all that it wraps, comes from a library that autopatch knows."""
    if isinstance(code, type):
        return all(str(base.__module__).partition(".")[0] in _LIBRARIES for base in code.__mro__)
    if isinstance(code, partial):
        is_known = _is_from_library(code.func)
    elif hasattr(code, "__globals__"):  # unlike __module__, functools.wraps does not copy it
        is_known = code.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES
    else:
        is_known = _is_from_library(type(code))
    return is_known and (not hasattr(code, "__wrapped__") or _is_from_library(code.__wrapped__))


def first_foreign(model: nn.Module, modules: list[nn.Module]) -> nn.Module | None:
    """Returns the first of these modules that runs the script's own code, or that of an unknown library."""
    for module in modules:
        # What wraps the model's own ``forward`` on the instance runs outside the call.
        forward = type(module).forward if module is model else module.forward
        if not (_is_from_library(type(module)) and _is_from_library(forward)):
            return module
    return None


def with_sharded_rotary(modules: list[nn.Module]) -> AbstractContextManager[None]:
    """Gives each rotary embedding its positions as a ``Whole``, so that its own code computes a shard of the tables."""
    rotaries = [module for module in modules if type(module).__name__.endswith("RotaryEmbedding")]
    return forwards.replaced(rotaries, _rotary)


def _rotary(module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    arguments, active = Arguments.of(type(module).forward, args, kwargs), scope.current()
    positions = arguments.values.get("position_ids")
    if not (isinstance(active, scope.CallScope) and active.keeps_shards and type(positions) is Tensor):
        return forward(*args, **kwargs)
    if positions.dim() < 2 or positions.size(-1) != active.tokens.length or positions.requires_grad:
        return forward(*args, **kwargs)
    sharded = whole.known(positions, Split.even(active.call.group, active.tokens.length), positions.dim() - 1)
    return arguments.edited(lambda _name, value: sharded if value is positions else value).pass_to(forward)


def _unwrapped(module: Any) -> Any:
    """Returns the module that ``torch.compile`` has wrapped, or any other as it is."""
    return _unwrapped(module._orig_mod) if isinstance(module, torch._dynamo.OptimizedModule) else module


@contextmanager
def uncompiled(modules: list[nn.Module]) -> Iterator[None]:
    """Runs those of these modules that have no children uncompiled, since a graph gathers each ``Whole`` that it gets.

    They are the embedding, the final norm and the output layer, which regional compilation compiles one by one.
    """
    single = [module for module in modules if not _unwrapped(module)._modules]
    wrappers = [module for module in single if module._modules]
    with ExitStack() as stack:
        stack.enter_context(forwards.replaced(wrappers, lambda module, _, /, *x, **y: module._orig_mod(*x, **y)))
        for attributes in map(vars, single):
            if compiled := attributes.pop("_compiled_call_impl", None):
                stack.callback(attributes.update, _compiled_call_impl=compiled)
        yield
