"""Wraps the functions of a model's layers as the model is built, so that they try a fused kernel first.

The wrapper goes on the class or the Python module. A layer gets no state, so it copies, pickles and shards as before.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels.stock import Stock
from autopatch.patches import context
from autopatch.patches.fusing import tracing

COMPILED = "torch.compile traced it"


def for_each_layer(post_init: Function, rule: str, visit: Callable[[nn.Module], None]) -> Function:
    """Wraps ``PreTrainedModel.post_init``, to call ``visit`` on every submodule of each new model first."""

    @functools.wraps(post_init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for layer in self.modules():
            try:
                if not isinstance(layer, torch.jit.ScriptModule):
                    visit(layer)
            except Exception as error:  # a kernel is never a reason not to build a model
                outcomes.count_layer(rule, type(layer).__name__, f"examining it raised {type(error).__name__}")
        return post_init(self, *args, **kwargs)

    return wrapper


def guarded(original: Function, kernel: Function, rule: str, name: str | Callable[[], str] | None = None) -> Function:
    """Returns a function that calls ``kernel``, and falls back to ``original`` if that returns ``Stock(reason)``.

    The report counts each call under ``name``, which may be a function, or else under the class of the first argument.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        label = name() if callable(name) else name or (type(args[0]).__name__ if args else "")
        if torch.compiler.is_compiling():
            outcomes.count_layer(rule, label, COMPILED)
            return original(*args, **kwargs)
        is_trusted = context.passes_check(rule, kernel, original, args, kwargs)
        result = kernel(*args, **kwargs) if is_trusted else Stock("it failed --check")
        if type(result) is not Stock:
            outcomes.count_layer(rule, label)
            return result
        if not any(isinstance(argument, fx.Proxy) for argument in args):  # its caller is being traced, not run
            outcomes.count_layer(rule, label, str(result))
        return original(*args, **kwargs)

    return looking_like(original, call, rule)


def looking_like(original: Function, wrapper: Function, rule: str) -> Function:
    """Gives ``wrapper`` the name and signature of ``original``, marks it as the rule's, and hides it from tracing."""
    # Each wrapper needs its own code object, on which torch.compile keeps its cache and counts recompilations.
    wrapper.__code__ = wrapper.__code__.replace(co_name=getattr(original, "__name__", "call"))
    functools.update_wrapper(wrapper, original)
    vars(wrapper)["_autopatch_kernels"] = {rule, *getattr(original, "_autopatch_kernels", ())}
    tracing.STOCK_OF[wrapper] = tracing.stock(original)
    return wrapper


def lacks(function: Any, rule: str) -> bool:
    """Says whether this is a Python function that the rule has not wrapped yet."""
    return inspect.isfunction(function) and rule not in getattr(function, "_autopatch_kernels", ())


def wrap_method(cls: type, name: str, rule: str, wrap: Callable[[Function], Function]) -> None:
    """Wraps a method, once for each rule, on the base class that defines it, unless that class is torch's own."""
    owner = next(base for base in cls.__mro__ if name in vars(base))
    if not owner.__module__.startswith("torch.") and lacks(vars(owner)[name], rule):
        context.assign(owner, name, wrap(vars(owner)[name]))
