"""The losses of some tokens, and their gradients, a chunk of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Step = Callable[[Tensor], Tensor]


class Head(NamedTuple):
    """The output layer's operands, in one dtype."""

    hidden_states: Tensor  # [tokens, width]
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None

    def logits(self, hidden_states: Tensor, out: Tensor | None = None) -> Tensor:
        if self.bias is None:
            return torch.mm(hidden_states, self.weight.t(), out=out)
        return torch.addmm(self.bias, hidden_states, self.weight.t(), out=out)


class Task(NamedTuple):
    head: Head
    steps: Sequence[Step]  # applied to each logit on its own, before the softmax
    rows: Tensor  # the tokens that count, each at most once
    targets: Tensor  # one for each of them
    smoothing: float


def _rows_per_chunk(task: Task) -> int:
    """Each chunk reads the whole weight and its gradient, which pays off once the chunk is about as large."""
    vocabulary, width = task.head.weight.shape
    efficient = max(width, 256 if task.rows.device.type == "cpu" else 1024)
    return int(max(min(efficient, len(task.head.hidden_states) // 4), 2**20 // vocabulary, 16))


def losses_and_gradients(
    task: Task, needed: Sequence[bool] = (False, False, False), grad_output: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """Gradients are those of the head's operands, for the sum of the losses, each times its ``grad_output``."""
    head, step = task.head, _rows_per_chunk(task)
    precise = torch.promote_types(head.weight.dtype, torch.float32)
    losses = head.hidden_states.new_empty(len(task.rows), dtype=precise)
    grad_hidden_states = torch.zeros_like(head.hidden_states) if needed[0] else None
    grad_weight = torch.zeros_like(head.weight, dtype=precise) if needed[1] else None
    grad_bias = torch.zeros_like(head.bias, dtype=precise) if needed[2] else None
    buffer = head.hidden_states.new_empty(min(step, len(task.rows)), len(head.weight))

    with torch.autocast(head.hidden_states.device.type, enabled=False):
        for start in range(0, len(task.rows), step):
            chunk = slice(start, start + step)
            rows, targets = task.rows[chunk], task.targets[chunk, None]
            hidden_states = head.hidden_states.index_select(0, rows)
            scores = logits = head.logits(hidden_states, out=buffer[: len(rows)]).detach()
            if task.steps:
                with torch.set_grad_enabled(any(needed)):
                    logits.requires_grad_(any(needed))
                    for apply in task.steps:
                        scores = apply(scores)
            if scores is logits and scores.dtype == precise and scores.device.type == "cpu":
                log_probs = torch._log_softmax(scores, -1, False, out=scores)
            else:
                log_probs = scores.log_softmax(-1, dtype=precise)
            losses[chunk] = -log_probs.gather(1, targets)[:, 0]
            if task.smoothing:
                losses[chunk].lerp_(-log_probs.mean(1), task.smoothing)
            if not any(needed):
                continue

            gradient = gradient_in_place(log_probs, targets, task.smoothing)
            gradient = (gradient if grad_output is None else gradient.mul_(grad_output[chunk, None])).to(scores.dtype)
            if task.steps:
                (gradient,) = torch.autograd.grad(scores, logits, gradient)
            if grad_hidden_states is not None:
                grad_hidden_states.index_copy_(0, rows, gradient @ head.weight)
            if grad_weight is not None and gradient.dtype == precise:
                grad_weight.addmm_(gradient.t(), hidden_states)
            elif grad_weight is not None:
                grad_weight.add_(gradient.t() @ hidden_states)
            if grad_bias is not None:
                grad_bias.add_(gradient.sum(0, dtype=precise))
    return losses, [grad_hidden_states, grad_weight, grad_bias]


def by_formula(
    task: Task, needed: Sequence[bool] = (False, False, False), grad_output: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """The same as stock code has it: all logits at once, torch's cross-entropy, and autograd."""
    with torch.set_grad_enabled(any(needed)), torch.autocast(task.rows.device.type, enabled=False):
        hidden_states, weight, bias = operands = [
            None if part is None else part.detach().requires_grad_(wanted)
            for part, wanted in zip(task.head, needed, strict=True)
        ]
        scores = F.linear(hidden_states[task.rows], weight, bias)  # type: ignore[index]
        for apply in task.steps:
            scores = apply(scores)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        losses = F.cross_entropy(scores, task.targets, reduction="none", label_smoothing=task.smoothing)
        wanted = list(compress(operands, needed))
        total = (losses if grad_output is None else losses * grad_output).sum()
        found = iter(torch.autograd.grad(total, wanted) if wanted else ())
    return losses.detach(), [next(found) if is_needed else None for is_needed in needed]


def gradient_in_place(log_probs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Turns each row's log-probabilities into the gradient of its loss. ``targets`` is a column."""
    gradient = log_probs.exp_()
    if smoothing:
        gradient.sub_(smoothing / gradient.size(1))
    return gradient.scatter_(1, targets, gradient.gather(1, targets) - (1 - smoothing))
