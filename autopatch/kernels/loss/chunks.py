"""Computes the output layer, its cross-entropy and their gradients, one chunk of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

Step = Callable[[Tensor], Tensor]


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


def _rows_per_chunk(task: Task) -> int:
    """Returns the number of tokens in a chunk.

    Each chunk reads the whole weight and its gradient, which pays off once the chunk's logits are about as large as the
    weight.
    """
    vocab_size, hidden_size = task.head.weight.shape
    efficient = max(hidden_size, 256 if task.rows.device.type == "cpu" else 1024)
    return int(max(min(efficient, len(task.head.hidden_states) // 4), 2**20 // vocab_size, 16))


def losses_and_gradients(
    task: Task, needed: Sequence[bool] = (False, False, False), grad_output: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """Returns the loss of each token in ``task.rows``, and the gradients of (hidden_states, weight, bias).

    The gradients are those of ``(losses * grad_output).sum()``, or of the plain sum without ``grad_output``. Those that
    are not ``needed`` are None.
    """
    head, chunk_size = task.head, _rows_per_chunk(task)
    accum_dtype = torch.promote_types(head.weight.dtype, torch.float32)
    losses = head.hidden_states.new_empty(len(task.rows), dtype=accum_dtype)
    grad_hidden_states = torch.zeros_like(head.hidden_states) if needed[0] else None
    grad_weight = torch.zeros_like(head.weight, dtype=accum_dtype) if needed[1] else None
    grad_bias = torch.zeros_like(cast("Tensor", head.bias), dtype=accum_dtype) if needed[2] else None
    buffer = head.hidden_states.new_empty(min(chunk_size, len(task.rows)), len(head.weight))

    with torch.autocast(head.hidden_states.device.type, enabled=False):
        for start in range(0, len(task.rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            rows, targets = task.rows[chunk], task.targets[chunk, None]
            hidden_states = head.hidden_states.index_select(0, rows)
            scores = logits = head.logits(hidden_states, out=buffer[: len(rows)]).detach()
            if task.steps:
                with torch.set_grad_enabled(any(needed)):
                    logits.requires_grad_(any(needed))
                    for apply in task.steps:
                        scores = apply(scores)
            if scores is logits and scores.dtype == accum_dtype and scores.device.type == "cpu":
                log_probs = torch._log_softmax(scores, -1, False, out=scores)
            else:
                log_probs = scores.log_softmax(-1, dtype=accum_dtype)
            losses[chunk] = -log_probs.gather(1, targets)[:, 0]
            if task.label_smoothing:
                losses[chunk].lerp_(-log_probs.mean(1), task.label_smoothing)
            if not any(needed):
                continue

            gradient = gradient_in_place(log_probs, targets, task.label_smoothing)
            gradient = (gradient if grad_output is None else gradient.mul_(grad_output[chunk, None])).to(scores.dtype)
            if task.steps:
                (gradient,) = torch.autograd.grad(scores, logits, gradient)
            if grad_hidden_states is not None:
                grad_hidden_states.index_add_(0, rows, gradient @ head.weight)
            if grad_weight is not None and gradient.dtype == accum_dtype:
                grad_weight.addmm_(gradient.t(), hidden_states)
            elif grad_weight is not None:
                grad_weight.add_(gradient.t() @ hidden_states)
            if grad_bias is not None:
                grad_bias.add_(gradient.sum(0, dtype=accum_dtype))
    return losses, [grad_hidden_states, grad_weight, grad_bias]


def by_formula(
    task: Task, needed: Sequence[bool] = (False, False, False), grad_output: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """Computes what ``losses_and_gradients`` does the plain way: full logits, torch's cross-entropy and autograd."""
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


def gradient_in_place(log_probs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
    """Overwrites ``log_probs`` [tokens, vocab_size] with the gradient of each token's logits.

    ``targets`` is [tokens, 1].
    """
    gradient = log_probs.exp_()
    if label_smoothing:
        gradient.sub_(label_smoothing / gradient.size(1))
    return gradient.scatter_(1, targets, gradient.gather(1, targets) - (1 - label_smoothing))
