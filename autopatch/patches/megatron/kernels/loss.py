"""Fuses a GPT's output layer with Megatron's vocabulary-parallel cross-entropy.

While the model computes its loss, its output layer returns deferred logits, and the cross-entropy takes them in chunks.
Megatron's loss is one for each token, so its gradient is not known in forward. Nearly always it is a multiple of the
loss mask, and the kernel precomputes for that; backward finds out, and computes the logits again if it is not.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels import loss
from autopatch.patches import context
from autopatch.patches.fusing import layers, logits, recognition
from autopatch.patches.megatron.own_code import is_megatrons
from autopatch.patches.stock_torch import Replaced

RULE = "kernels-megatron.loss"
_REPLACED = Replaced("matmul")
_running: ContextVar[_Call | None] = ContextVar("autopatch_megatron_loss", default=None)
_latest: weakref.WeakKeyDictionary[Any, loss.Usage] = weakref.WeakKeyDictionary()  # each model's last training loss


def defer_logits(original: Function) -> Function:
    """Wraps ``GPTModel._postprocess``, which runs the output layer and the loss."""
    signature = inspect.signature(original)

    @wraps(original)
    def _postprocess(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.post_process:
            return original(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            outcomes.count_layer(RULE, type(self).__name__, layers.COMPILED)
            return original(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments
        if reason := _why_not(self, given):
            outcomes.count_layer(RULE, type(self).__name__, reason)
            return original(self, *args, **kwargs)

        own_tokens = vars(self).get("_autopatch_own_tokens", lambda mask: mask)  # --cp gives the loss only a shard
        call = _Call(self, own_tokens(given.get("loss_mask")))
        vars(self.output_layer)["_forward_impl"], token = call.linear, _running.set(call)
        try:
            output = original(self, *args, **kwargs)
        finally:
            _running.reset(token)
            del vars(self.output_layer)["_forward_impl"]
        outcomes.count_layer(RULE, type(self).__name__, call.why_stock())
        return output

    return _postprocess


def _why_not(model: Any, given: dict[str, Any]) -> str:
    from megatron.core.tensor_parallel import ColumnParallelLinear

    head = model.output_layer
    if given["labels"] is None:
        return "it was given no labels"
    if type(head) is not ColumnParallelLinear or "_forward_impl" in vars(head):
        return "its output layer is not a plain ColumnParallelLinear"
    if head.gradient_accumulation_fusion or head.config.defer_embedding_wgrad_compute:
        return "an extension computes the gradient of its output layer"
    gathers = head.gather_output if given.get("runtime_gather_output") is None else given["runtime_gather_output"]
    return "it gathers its logits" if gathers and head.tp_group.size() > 1 else ""


def _bypassed() -> Iterator[tuple[str, Any]]:
    """Yields the functions of Megatron's that the kernel takes the place of, with their names."""
    from megatron.core.tensor_parallel import cross_entropy, layers

    yield "_forward_impl", layers.ColumnParallelLinear._forward_impl
    for name in ("linear_with_grad_accumulation_and_async_allreduce", "linear_with_frozen_weight"):
        yield name, getattr(layers, name)
    for owner in (
        layers.LinearWithGradAccumulationAndAsyncCommunication,
        layers.LinearWithFrozenWeight,
        cross_entropy._VocabParallelCrossEntropy,
        cross_entropy.VocabParallelCrossEntropy,
    ):
        for name, value in vars(owner).items():
            if isinstance(value, staticmethod) or inspect.isfunction(value):
                yield f"{owner.__name__}.{name}", getattr(owner, name)


class _Call:
    """Holds the state of one call of a model with labels."""

    def __init__(self, model: Any, loss_mask: Any) -> None:
        self._model, self._loss_mask = model, loss_mask
        self._origins: list[loss.Origin] = []  # those of multi-token prediction come first
        self._why_stock = "it did not call its output layer"

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None, **how: Any) -> Any:
        """Takes the place of the output layer's ``_forward_impl``."""
        from megatron.core import tensor_parallel

        head, group = self._model.output_layer, how["tp_group"]
        operands = [weight] if bias is None else [weight, bias]
        like_gathered = input.expand(group.size(), *input.shape) if how["sequence_parallel"] else input
        self._why_stock = (
            logits.why_too_few(like_gathered, weight)
            or recognition.why_no_kernel(input, *operands, replaces=_REPLACED)
            or logits.why_not_worth_it(like_gathered, *operands)
            or next((f"other code has replaced {name}" for name, code in _bypassed() if not is_megatrons(code)), "")
        )
        if self._why_stock:
            return type(head)._forward_impl(head, input=input, weight=weight, bias=bias, **how)
        if how["sequence_parallel"]:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, True, group=group)
        elif how["allreduce_dgrad"]:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=group)
        deferred = logits.deferred(RULE, input, weight, bias, borrow=True)
        self._origins.append(deferred.origin)
        return deferred

    def cross_entropy(self, scores: loss.Logits, target: Tensor, group: dist.ProcessGroup) -> Tensor | None:
        """Returns the loss of each token, or None to leave it to Megatron."""
        origin, first = scores.origin, group.rank() * scores.size(-1)
        place = next((index for index, other in enumerate(self._origins) if other is origin), None)
        fits = type(target) is Tensor and target.dtype == torch.int64 and target.device == scores.device
        if place is None or not fits or target.shape != scores.shape[:-1]:
            return None
        guess, mask = torch.ones_like(target), self._loss_mask
        if type(mask) is Tensor and mask.shape == target.shape[::-1] and mask.device == target.device:
            guess = mask.t()
        if context.is_checking() and not _passes_check(scores, target, first, guess, group):
            self._why_stock = "it failed --check"
            return None
        gather = partial(_gather, group)
        # Each precomputed loss would hold a gradient of the weight, so those of multi-token prediction are not.
        if place != (self._model.config.mtp_num_layers or 0) or not scores.requires_grad:
            return loss.sharded_cross_entropy(scores, target, first, gather)
        origin.usage.was_guess_wrong = _latest.get(self._model, origin.usage).was_guess_wrong
        _latest[self._model] = origin.usage
        return loss.sharded_cross_entropy(scores, target, first, gather, guess, not origin.usage.was_guess_wrong)

    def why_stock(self) -> str:
        is_fused = all(origin.usage.was_fused and not origin.usage.was_built for origin in self._origins)
        return self._why_stock or ("" if is_fused else "it does more to its logits than scale or cap them")


def _gather(group: dist.ProcessGroup, own: Tensor) -> Tensor:
    if group.size() == 1:
        return own[None]
    every = own.new_empty(group.size(), *own.shape)
    dist.all_gather(list(every), own, group=group)
    return every


def _passes_check(scores: loss.Logits, target: Tensor, first: int, guess: Tensor, group: dist.ProcessGroup) -> bool:
    """Compares the kernel with torch's cross-entropy, and returns one verdict for the whole group.

    A comparison may not communicate. So in it, the other ranks have one class between them, whose logit is 0.
    """
    origin, replay, classes = scores.origin, scores.replay, scores.size(-1)
    columns = torch.where((target >= first) & (target < first + classes), target - first, classes)

    def beside_one_class(own: Tensor) -> Tensor:
        zeros = torch.zeros_like(own[0])
        return torch.stack([own, torch.stack([zeros, zeros + 1, zeros, 1 - own[3]])])

    def per_token(projected: Tensor) -> Tensor:
        if loss.can_fuse(scores := replay(projected)):
            return loss.sharded_cross_entropy(scores, target, first, beside_one_class, guess, True)
        padded = F.pad(scores.to(torch.promote_types(scores.dtype, torch.float32)), (0, 1))
        return F.cross_entropy(padded.flatten(0, -2), columns.flatten(), reduction="none").view(target.shape)

    assert origin.approves is not None
    as_guessed = origin.approves(origin, lambda projected: (per_token(projected) * guess).sum())
    verdict = torch.tensor([float(as_guessed and origin.approves(origin, per_token))], device=target.device)
    return bool(_gather(group, verdict).all())


def in_chunks(original: Function) -> Function:
    """Wraps ``vocab_parallel_cross_entropy``."""

    def group_for(scores: Tensor, label_smoothing: float = 0.0) -> Any:
        from megatron.core import parallel_state

        return None if label_smoothing else parallel_state.get_tensor_model_parallel_group()

    return _taking_deferred_logits(original, group_for)


def native_in_chunks(original: Function) -> Function:
    """Wraps ``fused_vocab_parallel_cross_entropy``, which rounds the gradient of any logits to bfloat16."""
    return _taking_deferred_logits(
        original, lambda scores, tp_group: tp_group if scores.dtype == torch.bfloat16 else None
    )


def _taking_deferred_logits(original: Function, group_for: Callable[..., Any]) -> Function:
    """``group_for`` takes the logits and the options, and returns the group, or None if the kernel will not do."""
    is_stock = is_megatrons(original)

    @wraps(original)
    def cross_entropy(vocab_parallel_logits: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        scores = vocab_parallel_logits
        if not isinstance(scores, loss.Logits):
            return original(scores, target, *args, **kwargs)
        call, group = _running.get(), group_for(scores, *args, **kwargs)
        is_served = is_stock and group is not None and loss.can_fuse(scores)
        losses = call.cross_entropy(scores, target, group) if call and is_served else None
        return original(scores.plain(), target, *args, **kwargs) if losses is None else losses

    return cross_entropy
