"""Wraps the ``forward`` of each model: the one that the script calls, and the language model inside it."""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.engine import outcomes
from autopatch.engine.counting import at_trace_time
from autopatch.parallel import gradients
from autopatch.patches import context, peers
from autopatch.patches.arguments import Function
from autopatch.patches.transformers import layers
from autopatch.patches.transformers.context_parallel import RULE, caches, probe, scope, stack, whole
from autopatch.patches.transformers.context_parallel.attention import InLayer
from autopatch.patches.transformers.context_parallel.call import Call
from autopatch.patches.transformers.context_parallel.tokens import Arguments, Tokens, mapped, tensors_in

_call: ContextVar[Call | None] = ContextVar("autopatch_call", default=None)


def group_of_split_call() -> Any:
    call = _call.get()
    return None if call is None else call.split_over


def in_every_model(post_init: Function) -> Function:
    @wraps(post_init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = post_init(self, *args, **kwargs)
        layers.wrap_method(type(self), "forward", RULE, _wrap)
        return result

    return wrapper


def _wrap(original: Function) -> Function:
    reads_text = bool({"input_ids", "inputs_embeds"} & inspect.signature(original).parameters.keys())

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not reads_text or isinstance(scope.current(), InLayer):
            return original(self, *args, **kwargs)
        arguments = Arguments.of(original, args, kwargs)
        if (call := _call.get()) is not None:
            return _run(call, self, original, arguments)
        call = Call(self, arguments.values)
        if any(part.requires_grad for part in tensors_in(arguments.values)) and not call.why_whole:
            arguments = arguments.edited(lambda _name, value: mapped(_with_whole_gradient, value))
        token = _call.set(call)
        try:
            return mapped(whole.gathered, _run(call, self, original, arguments))
        finally:
            _call.reset(token)

    uncompiled = torch.compiler.disable(run)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _say_uncompiled(type(self).__name__)
        return uncompiled(self, *args, **kwargs)

    return layers.looking_like(original, forward, RULE)


@at_trace_time
def _say_uncompiled(name: str) -> None:
    context.warn(f"under --cp, torch.compile leaves {name} uncompiled.")


def _with_whole_gradient(tensor: Tensor) -> Tensor:
    return gradients.with_mean_gradient(tensor, peers.group()) if tensor.requires_grad else tensor


def _run(call: Call, model: Any, original: Function, arguments: Arguments) -> Any:
    def stock() -> Any:
        return arguments.given_to(original.__get__(model))

    values, place = arguments.values, scope.current()
    text = next((values[name] for name in ("inputs_embeds", "input_ids") if values.get(name) is not None), None)
    own_layers = stack.layers_of(model)
    is_under_way = isinstance(place, stack.InStack) and place.layers == own_layers  # this is a base class's forward
    if is_under_way or not own_layers or not isinstance(text, Tensor) or text.dim() < 2:
        return stock()

    caches.refuse_unfilled(values)
    tokens, reason = Tokens(*text.shape[:2]), call.why_whole
    if not reason and tokens.length < stack.shortest(peers.group()):
        reason = "its sequences were too short"
    if not reason and any(caches.is_filled(value) for value in values.values()):
        reason = "it was given a cache, or use_cache=True"
    if reason:
        outcomes.count_layer(RULE, type(model).__name__, reason)
        with scope.Scope().entered():  # so that its recomputation is known to be of the whole
            return stock()

    if getattr(call.model, "_tp_size", None) not in (None, 1):
        raise stack.refusal(call.model, model, probe.SPLIT_ALREADY)
    inside = stack.InStack(call.model, own_layers, stack.norms_of(model), peers.group(), tokens)
    with inside.entered():
        output = stock()
    if not inside.was_split:
        raise stack.refusal(call.model, own_layers[0], "its input does not have the batch first")
    call.split_over = inside.group
    if torch.is_grad_enabled() and not call.is_data_parallel:
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                gradients.average_after_backward(tensor, call.model, inside.group)
    return output
