"""Fuses a plain model's output layer with the ``F.cross_entropy`` that follows it.

Nothing marks a ``F.linear`` call as the output layer, and it runs before the loss shows what it was for. So the rule
guesses: a call is deferred if it is as wide as a vocabulary, which is the length of an embedding table or the number of
classes in an earlier loss. A wrong guess costs a little time and changes no value, and the rule learns from it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels.loss import Logits, saving
from autopatch.patches import context
from autopatch.patches.fusing import layers, logits, recognition
from autopatch.patches.stock_torch import Replaced
from autopatch.patches.torch.kernels import calls

RULE = "kernels-torch.loss"
_NO_OUTPUT_LAYER = f"no F.linear was seen to widen its input more than {logits.WIDEST_MLP} times into logits"
_REPLACED = Replaced("linear", "cross_entropy", "log_softmax", "nll_loss")


@dataclass
class _OutputLayer(logits.Record):
    """The record of one vocabulary size, with or without gradients."""

    why_stock: str = _NO_OUTPUT_LAYER  # for its latest call


_vocabularies: dict[int, tuple[_OutputLayer, _OutputLayer]] = {}


def _output_layer(vocab_size: int) -> _OutputLayer:
    if vocab_size not in _vocabularies:
        _vocabularies[vocab_size] = _OutputLayer(), _OutputLayer()
    return _vocabularies[vocab_size][torch.is_grad_enabled()]


def note_vocabulary(original: Function) -> Function:
    """Wraps ``F.embedding``, so that the loss is fused from the first step on, where memory may already be short."""

    @wraps(original)
    def embedding(*args: Any, **kwargs: Any) -> Any:
        if vocab_size := _weight_shape(args, kwargs)[0]:
            _output_layer(vocab_size)
        return original(*args, **kwargs)

    return embedding


def _weight_shape(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    """Returns the shape of a call's weight, or (0, 0) if that is no matrix, or the call is being traced."""
    weight = args[1] if len(args) > 1 else kwargs.get("weight")
    if torch.compiler.is_compiling() or not isinstance(weight, Tensor) or torch._C._get_tracing_state():
        return 0, 0
    with torch._C.DisableTorchFunction():  # or a function mode would see us look
        shape: Any = () if weight.is_nested else weight.shape
    return shape if len(shape) == 2 and type(shape[0]) is type(shape[1]) is int else (0, 0)


def defer_logits(original: Function) -> Function:
    """Wraps ``F.linear``. Any call that is not as wide as a vocabulary passes straight through."""

    @wraps(original)
    def linear(*args: Any, **kwargs: Any) -> Any:
        vocab_size, hidden_size = _weight_shape(args, kwargs)
        if vocab_size <= logits.WIDEST_MLP * hidden_size or vocab_size not in _vocabularies:
            return original(*args, **kwargs)
        layer = _output_layer(vocab_size)
        if calls.is_inside_other_model():
            layer.why_stock = "its output layer belongs to a model of transformers or Megatron"
            return original(*args, **kwargs)
        if not calls.is_from_script():
            return original(*args, **kwargs)
        named = [kwargs[name] for name in ("input", "weight", "bias")[len(args) :] if name in kwargs]
        operands = [operand for operand in (*args, *named) if operand is not None]
        is_usual = len(named) == len(kwargs) and 2 <= len(operands) <= 3 and (bool(args) or "input" in kwargs)
        layer.why_stock = _why_not(layer, *operands) if is_usual else "its output layer is called in another way"
        if layer.why_stock:
            return original(*args, **kwargs)
        deferred = logits.deferred(RULE, *operands)
        layer.follow(deferred.origin)
        return deferred

    return linear


def defer_under_zero3(original: Function) -> Function:
    """Wraps the function that DeepSpeed's ZeRO-3 puts in the place of ``F.linear``, and so of the wrap above."""
    return original if context.why_off(RULE) else defer_logits(original)


def _why_not(layer: _OutputLayer, *operands: Any) -> str:
    if reason := recognition.why_no_kernel(*operands, replaces=_REPLACED):
        return reason
    if reason := logits.why_too_few(*operands[:2]):
        return reason
    vocab_size, hidden_size = operands[1].shape
    is_dense = all(operand.layout is torch.strided for operand in operands)
    if not (is_dense and hidden_size and all(bias.shape == (vocab_size,) for bias in operands[2:])):
        return "its input does not fit its output layer"
    if reason := logits.why_not_worth_it(*operands):
        return reason
    if saving.has_hooks():  # the recomputation would have to repeat our guess, and a checkpoint keeps no logits anyway
        return "its output layer is checkpointed, or under other saved-tensor hooks"
    return layer.why_missed() if layer.is_paused() else ""


def note_loss(original: Function) -> Function:
    """Wraps ``F.cross_entropy`` to learn its number of classes, and to count it. Deferred logits do the fusing."""

    @wraps(original)
    def cross_entropy(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            outcomes.count_layer(RULE, "cross_entropy", layers.COMPILED)
            return original(*args, **kwargs)
        scores: Any = args[0] if args else kwargs.get("input")
        if type(scores) not in (Tensor, Logits) or not calls.is_from_script() or calls.is_inside_other_model():
            return original(*args, **kwargs)
        loss = original(*args, **kwargs)
        if type(classes := scores.shape[min(1, scores.ndim - 1)]) is int:
            layer = _output_layer(classes)
            layer.pause = max(0, layer.pause - 1)
            is_fused = isinstance(scores, Logits) and scores.is_pending
            why_stock = "" if is_fused else layer.why_stock or layer.why_missed()
            outcomes.count_layer(RULE, calls.layer_name("cross_entropy"), why_stock)
        return loss

    return cross_entropy
