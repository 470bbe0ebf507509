"""Wraps the ``forward`` of each model: the one that the script calls, and the language model inside it."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels.loss import Logits
from autopatch.patches import compiling, context, whole
from autopatch.patches.fusing import layers
from autopatch.patches.transformers import parts
from autopatch.patches.transformers.context_parallel import RULE, caches, ends, layer_loop, proof, scope
from autopatch.patches.transformers.context_parallel.attention import LayerScope
from autopatch.patches.transformers.context_parallel.call import ModelCall
from autopatch.patches.transformers.context_parallel.tokens import Arguments, Tokens, map_tensors, tensors_in

_call: ContextVar[ModelCall | None] = ContextVar("autopatch_call", default=None)
_SQUARE = "its batch had as many sequences as each had tokens, so that no shape told which are the tokens"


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
        keep_out_of_graphs(type(self), RULE)
        return result

    return wrapper


def keep_out_of_graphs(kind: type, rule: str) -> None:
    """Puts a graph break around the wrapper that ``rule`` has put on the ``forward`` of this model class, if any."""
    if not layers.lacks(kind.forward, rule):  # type: ignore[attr-defined]
        mark = f"{rule} outside graphs"
        layers.wrap_method(kind, "forward", mark, partial(_outside_graphs, mark))


def _outside_graphs(mark: str, original: Function) -> Function:
    compiling.prepare()

    @compiling.outside_graphs
    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if compiling.is_wanted() and any(isinstance(x, Logits) and x.is_pending for x in tensors_in(output)):
            compiling.leave_wrappers_uncompiled()
        return output

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(self, *args, **kwargs)

    return layers.looking_like(original, forward, mark)


def _wrap(original: Function) -> Function:
    reads_text = bool({"input_ids", "inputs_embeds"} & inspect.signature(original).parameters.keys())

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not reads_text or isinstance(scope.current(), LayerScope):
            return original(self, *args, **kwargs)
        arguments = Arguments.of(original, args, kwargs)
        if (call := _call.get()) is not None:
            return _run(call, self, original, arguments)
        call = ModelCall(self, arguments.values)
        with ExitStack() as stack:
            stack.callback(_call.reset, _call.set(call))
            if _has_text(arguments) and parts.has_layers(self):
                stack.enter_context(call.same_random_numbers())
                if not _why_whole(call, arguments):
                    stack.enter_context(scope.CallScope(call, _tokens(arguments)).entered())
                    stack.enter_context(ends.uncompiled(call.around_layers))
            output = map_tensors(whole.gathered, _run(call, self, original, arguments))
        call.finish(output)
        if compiling.is_wanted() and not call.was_split:
            context.warn(f"under --cp, torch.compile leaves {type(self).__name__} uncompiled in unsplit calls.")
        return output

    return layers.looking_like(original, forward, RULE)


def _text(arguments: Arguments) -> Any:
    """Returns ``inputs_embeds``, or else ``input_ids``, or None."""
    return next((x for name in ("inputs_embeds", "input_ids") if (x := arguments.values.get(name)) is not None), None)


def _has_text(arguments: Arguments) -> bool:
    return isinstance(text := _text(arguments), Tensor) and text.dim() >= 2


def _tokens(arguments: Arguments) -> Tokens:
    return Tokens(*_text(arguments).shape[:2])


def _why_whole(call: ModelCall, arguments: Arguments) -> str:
    """Returns the reason that a model which has these arguments must run on whole sequences, or ""."""
    if call.why_whole:
        return call.why_whole
    if (tokens := _tokens(arguments)).length < layer_loop.min_length(call.group):
        return "its sequences were too short"
    if tokens.length == tokens.batch:
        return _SQUARE
    return "it was given a cache, or use_cache=True" * any(map(caches.is_filled, arguments.values.values()))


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
    if reason := _why_whole(call, arguments):
        if reason == _SQUARE:
            context.warn(f"--cp did not split a call of {type(model).__name__}: {reason}.")
        outcomes.count_layer(RULE, type(model).__name__, reason)
        with scope.Scope().entered():  # tells a checkpoint's recomputation that the sequences are whole
            return stock()

    if getattr(call.model, "_tp_size", None) not in (None, 1):
        raise layer_loop.refusal(call.model, model, proof.SPLIT_ALREADY)
    loop = layer_loop.LayerLoopScope(call, own_layers, layer_loop.norms_of(model), _tokens(arguments))
    with loop.entered(), ends.with_sharded_rotary(call.around_layers):
        output = stock()
    loop.finish()
    return output
