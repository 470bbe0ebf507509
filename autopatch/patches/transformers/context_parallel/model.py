"""Wraps the ``forward`` of each model: the one that the script calls, and the language model inside it."""

from __future__ import annotations

import inspect
from contextlib import nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.compiling import at_trace_time
from autopatch.base.types import Function
from autopatch.patches import context, whole
from autopatch.patches.fusing import layers
from autopatch.patches.transformers import parts
from autopatch.patches.transformers.context_parallel import RULE, caches, layer_loop, proof, scope
from autopatch.patches.transformers.context_parallel.attention import LayerScope
from autopatch.patches.transformers.context_parallel.call import ModelCall
from autopatch.patches.transformers.context_parallel.tokens import Arguments, Tokens, map_tensors

_call: ContextVar[ModelCall | None] = ContextVar("autopatch_call", default=None)


def split_call() -> ModelCall | None:
    """Returns the model call in progress if any of its layers has run on a shard, or else None."""
    call = _call.get()
    return call if call is not None and call.was_split else None


def in_every_model(post_init: Function) -> Function:
    """Wraps ``PreTrainedModel.post_init``, to wrap the ``forward`` of each model class as it is first built."""

    @wraps(post_init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = post_init(self, *args, **kwargs)
        layers.wrap_method(type(self), "forward", RULE, _wrap)
        return result

    return wrapper


def _wrap(original: Function) -> Function:
    reads_text = bool({"input_ids", "inputs_embeds"} & inspect.signature(original).parameters.keys())

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not reads_text or isinstance(scope.current(), LayerScope):
            return original(self, *args, **kwargs)
        arguments = Arguments.of(original, args, kwargs)
        if (call := _call.get()) is not None:
            return _run(call, self, original, arguments)
        call = ModelCall(self, arguments.values)
        token = _call.set(call)
        try:
            with call.same_random_numbers() if _has_text(arguments) and parts.has_layers(self) else nullcontext():
                output = map_tensors(whole.gathered, _run(call, self, original, arguments))
        finally:
            _call.reset(token)
        call.finish(output)
        return output

    uncompiled = torch.compiler.disable(run)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _warn_uncompiled(type(self).__name__)
        return uncompiled(self, *args, **kwargs)

    return layers.looking_like(original, forward, RULE)


@at_trace_time
def _warn_uncompiled(name: str) -> None:
    context.warn(f"under --cp, torch.compile leaves {name} uncompiled.")


def _text(arguments: Arguments) -> Any:
    """Returns ``inputs_embeds``, or else ``input_ids``, or None."""
    return next((x for name in ("inputs_embeds", "input_ids") if (x := arguments.values.get(name)) is not None), None)


def _has_text(arguments: Arguments) -> bool:
    return isinstance(text := _text(arguments), Tensor) and text.dim() >= 2


def _run(call: ModelCall, model: Any, original: Function, arguments: Arguments) -> Any:
    """Runs one model's ``forward``, with its own layers on shards if the call allows that."""

    def stock() -> Any:
        return arguments.pass_to(original.__get__(model))

    values, active = arguments.values, scope.current()
    own_layers = parts.layers_of(model)
    # True in the forward of a base class, which the model's own forward has called.
    is_under_way = isinstance(active, layer_loop.LayerLoopScope) and active.layers == own_layers
    if is_under_way or not own_layers or not _has_text(arguments):
        return stock()

    caches.refuse_unfilled(values)
    tokens, reason = Tokens(*_text(arguments).shape[:2]), call.why_whole
    if not reason and tokens.length < layer_loop.min_length(call.group):
        reason = "its sequences were too short"
    if not reason and tokens.length == tokens.batch:
        reason = "its batch had as many sequences as each had tokens, so that no shape told which are the tokens"
        context.warn(f"--cp did not split a call of {type(model).__name__}: {reason}.")
    if not reason and any(caches.is_filled(value) for value in values.values()):
        reason = "it was given a cache, or use_cache=True"
    if reason:
        outcomes.count_layer(RULE, type(model).__name__, reason)
        with scope.Scope().entered():  # tells a checkpoint's recomputation that the sequences are whole
            return stock()

    if getattr(call.model, "_tp_size", None) not in (None, 1):
        raise layer_loop.refusal(call.model, model, proof.SPLIT_ALREADY)
    loop = layer_loop.LayerLoopScope(call, own_layers, layer_loop.norms_of(model), tokens)
    with loop.entered():
        output = stock()
    loop.finish()
    return output
