"""Computes the output layer, its cross-entropy and their gradients, one chunk of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels.loss.shards import Shard

Step = Callable[[Tensor], Tensor]
# A half-precision gradient is rounded once for each chunk. With this many, its error is twice that of one rounding.
_MOST_ROUNDINGS = 8
_TILES = 16  # a temporary tensor is at most this fraction of the weight's gradient


class Head(NamedTuple):
    """Holds the operands of the output layer (the LM head), all in one dtype."""

    hidden_states: Tensor  # [tokens, hidden_size]
    weight: Tensor  # [vocab_size, hidden_size]
    bias: Tensor | None

    def logits(self, hidden_states: Tensor, out: Tensor | None = None) -> Tensor:
        if self.bias is None:
            return torch.mm(hidden_states, self.weight.t(), out=out)
        return torch.addmm(self.bias, hidden_states, self.weight.t(), out=out)


class Task(NamedTuple):
    """Describes one cross-entropy over the logits of an output layer."""

    head: Head
    steps: Sequence[Step]  # elementwise functions of the logits, applied before the softmax
    rows: Tensor  # the indices in ``head.hidden_states`` of the tokens that have a label
    targets: Tensor  # the label of each of those tokens
    label_smoothing: float
    shard: Shard | None = None  # if the head has only a part of the vocabulary
    is_cast: bool = False  # whether ``head.weight`` is autocast's copy of a weight whose gradient is in float32


def _rows_per_chunk(task: Task) -> int:
    """Returns the number of tokens in a chunk. Each chunk reads the whole weight and its gradient, so it needs many."""
    vocab_size, hidden_size = task.head.weight.shape
    tokens = len(task.head.hidden_states)
    efficient = max(hidden_size // 2, 256 if task.rows.is_cpu else 1024)
    ample = min(2**25 // vocab_size, tokens // 8)  # gains little more, so it shrinks with the tokens, as under --cp
    return int(max(min(efficient, tokens // 4), ample, 2**20 // vocab_size, 16))


def losses_and_gradients(
    task: Task, needed: Sequence[bool] = (False, False, False), grad_output: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """Returns the loss of each token in ``task.rows``, and the gradients of (hidden_states, weight, bias).

    The gradients are those of ``(losses * grad_output).sum()``, or of the plain sum without ``grad_output``. Those that
    are not ``needed`` are None.
    """
    head, chunk_size, count = task.head, _rows_per_chunk(task), len(task.rows)
    accum_dtype = torch.promote_types(head.weight.dtype, torch.float32)
    weight_dtype = accum_dtype if task.is_cast or count > _MOST_ROUNDINGS * chunk_size else head.weight.dtype
    losses = head.hidden_states.new_empty(count, dtype=accum_dtype)
    grad_hidden_states = torch.zeros_like(head.hidden_states) if needed[0] else None
    grad_weight = torch.zeros_like(head.weight, dtype=weight_dtype) if needed[1] else None
    grad_bias = torch.zeros_like(cast("Tensor", head.bias), dtype=accum_dtype) if needed[2] else None
    buffer = head.hidden_states.new_empty(min(chunk_size, count), len(head.weight))
    # The softmax takes a chunk in blocks, which bounds its float32 copies, and on a CPU keeps them in the cache.
    block_size = max(1, 2 ** (21 if task.rows.is_cpu else 25) // len(head.weight))

    with torch.autocast(head.hidden_states.device.type, enabled=False):
        for start in range(0, count, chunk_size):
            rows = task.rows[start : start + chunk_size]
            hidden_states = head.hidden_states.index_select(0, rows)
            chunk = head.logits(hidden_states, out=buffer[: len(rows)])
            for offset in range(0, len(rows), block_size):
                block = chunk[offset : offset + block_size]
                tokens = slice(start + offset, start + offset + len(block))
                losses[tokens] = _to_gradient(task, block, tokens, grad_output, any(needed))
                if grad_bias is not None:
                    grad_bias.add_(block.sum(0, dtype=accum_dtype))
            if grad_hidden_states is not None:
                grad_hidden_states.index_add_(0, rows, torch.mm(chunk, head.weight))
            if grad_weight is not None and chunk.dtype == weight_dtype:
                torch.addmm(grad_weight, chunk.t(), hidden_states, out=grad_weight)
            elif grad_weight is not None:
                for tile, part in zip(grad_weight.chunk(_TILES), chunk.t().chunk(_TILES), strict=True):
                    tile.add_(torch.mm(part, hidden_states))
    return losses, [grad_hidden_states, grad_weight, grad_bias]


def _to_gradient(task: Task, block: Tensor, tokens: slice, grad_output: Tensor | None, is_needed: bool) -> Tensor:
    """Returns the losses of a block of logits, and overwrites the block, with its gradient if that ``is_needed``."""
    scores = logits = block.detach().requires_grad_(is_needed) if task.steps else block
    with torch.set_grad_enabled(is_needed):
        for apply in task.steps:
            scores = apply(scores)
    accum_dtype = torch.promote_types(torch.promote_types(block.dtype, scores.dtype), torch.float32)
    # A step such as tanh needs its result for backward, so only a cast's result may be overwritten.
    is_saved = len(task.steps) > 1 or (bool(task.steps) and scores.dtype == block.dtype)
    softmax = Softmax.of(task, scores.detach().to(accum_dtype, copy=is_saved), tokens)
    if is_needed:
        gradient = gradient_in_place(softmax, None if grad_output is None else grad_output[tokens, None])
        if task.steps:
            (gradient,) = torch.autograd.grad(scores, logits, gradient.to(scores.dtype))
        if gradient.data_ptr() != block.data_ptr():
            block.copy_(gradient)
    return softmax.losses[:, 0]


class Softmax(NamedTuple):
    """Holds the softmax of some tokens as ``exponentials / sums``. The other tensors are [tokens, 1]."""

    exponentials: Tensor
    sums: Tensor
    losses: Tensor
    targets: Tensor  # the column of each label
    confidence: Tensor | float  # the probability that the label's column should have, before smoothing is added
    smoothing: float  # the probability that smoothing gives to every column

    @classmethod
    def of(cls, task: Task, scores: Tensor, tokens: slice) -> Softmax:
        """Overwrites ``scores``, which are the logits of these tokens of the task, after its steps."""
        targets, smoothing, shard = task.targets[tokens, None], task.label_smoothing, task.shard
        columns = targets if shard is None else (targets - shard.first).clamp(0, scores.size(1) - 1)
        largest, picked = scores.amax(1, keepdim=True), scores.gather(1, columns)
        scores.sub_(largest)
        mean = scores.mean(1, keepdim=True) if smoothing else None
        sums = scores.exp_().sum(1, keepdim=True)
        if shard is not None:
            is_own = columns + shard.first == targets
            losses, sums = shard.combine(tokens, largest, sums, picked, is_own)
            return cls(scores, sums, losses, columns, is_own.to(sums.dtype), 0.0)
        picked = picked.sub_(largest) if mean is None else picked.sub_(largest).lerp_(mean, smoothing)
        return cls(scores, sums, sums.log().sub_(picked), columns, 1 - smoothing, smoothing / scores.size(1))


def gradient_in_place(softmax: Softmax, grad_output: Tensor | None) -> Tensor:
    """Overwrites the exponentials with the gradient of the scores. ``grad_output`` is [tokens, 1], or None for ones."""
    weights = torch.ones_like(softmax.sums) if grad_output is None else grad_output
    gradient = softmax.exponentials.mul_(weights / softmax.sums)
    if softmax.smoothing:
        gradient.sub_(weights * softmax.smoothing)
    return gradient.scatter_(1, softmax.targets, gradient.gather(1, softmax.targets).sub_(weights * softmax.confidence))


def scale_in_place(gradient: Tensor, factor: Tensor) -> Tensor:
    """Multiplies by a scalar tensor, which is not rounded to the gradient's dtype first."""
    if gradient.dtype == factor.dtype:
        return gradient.mul_(factor)
    for tile in gradient.chunk(_TILES):
        tile.copy_(tile.to(factor.dtype).mul_(factor))
    return gradient


def by_formula(
    task: Task, needed: Sequence[bool] = (False, False, False), grad_output: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """Computes what ``losses_and_gradients`` does the plain way: full logits, torch's cross-entropy and autograd."""
    assert task.shard is None
    with torch.set_grad_enabled(any(needed)), torch.autocast(task.rows.device.type, enabled=False):
        operands: list[Any] = [
            None if part is None else part.detach().requires_grad_(wanted)
            for part, wanted in zip(task.head, needed, strict=True)
        ]
        hidden_states, weight, bias = operands
        scores = F.linear(hidden_states[task.rows], weight, bias)
        for apply in task.steps:
            scores = apply(scores)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        losses = F.cross_entropy(scores, task.targets, reduction="none", label_smoothing=task.label_smoothing)
        wanted = list(compress(operands, needed))
        total = (losses if grad_output is None else losses * grad_output).sum()
        gradients = iter(torch.autograd.grad(total, wanted) if wanted else ())
    return losses.detach(), [next(gradients) if is_needed else None for is_needed in needed]
