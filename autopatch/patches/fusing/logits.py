"""Runs an output layer as deferred logits, so that it fuses with the cross-entropy that follows, under ``--check``."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import dlpack

from autopatch.base.types import Function
from autopatch.kernels import devices, loss
from autopatch.kernels.deferred import Deferred
from autopatch.kernels.loss import chunks, loans
from autopatch.patches import context

FEWEST_LOGITS = 2**21  # the kernel's smallest chunk holds half as many
WIDEST_MLP = 4  # times the hidden size. Logits no wider than an MLP's activations are not worth saving.
# Some losses cost the kernel a fourth matmul. That is worth it where the logits are this many times the weight's size.
_WORTH_RECOMPUTING = 4
_WAS_READ = "the script needs its logits for more than cross-entropy"
_TOO_COSTLY = "its loss is in pieces, per token or in float16, with too few tokens to pay for a second matmul"


def deferred(
    rule: str, hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, *, borrow: bool | None = None
) -> loss.Logits:
    """Returns ``F.linear`` of these operands as deferred logits, whose loss ``--check`` compares under ``rule``."""
    for module in (torch, dlpack):
        if module.to_dlpack is torch._C._to_dlpack:
            context.assign(module, "to_dlpack", _to_dlpack)
    if not hasattr(resize_ := torch.UntypedStorage.resize_, "_autopatch_ends_loans"):
        context.assign(torch.UntypedStorage, "resize_", _ending_loans(resize_))
    logits = loss.linear(hidden_states, weight, bias, borrow=borrow)
    logits.origin.compute = partial(_checked, rule)
    logits.origin.approves = partial(_deferral_passes, rule) if context.is_checking() else None
    return logits


@dataclass
class Record:
    """Remembers whether it has paid to defer one output layer's logits for a loss of the script's own."""

    latest: loss.Usage = field(default_factory=loss.Usage)
    misses: int = 0  # how many deferred logits in a row had to be computed after all
    pause: int = 0  # how many losses must run before the next try
    has_fused: bool = False  # whether any before ``latest`` were fused

    def follow(self, origin: loss.Origin) -> None:
        """Notes new logits, which go to the script."""
        tokens, hidden_size = origin.head.hidden_states.shape
        origin.is_out, origin.may_recompute = True, tokens >= _WORTH_RECOMPUTING * hidden_size
        self.latest = origin.usage

    def expects_loss(self) -> bool:
        """Says whether the last logits that the script used went into a cross-entropy, and nothing else."""
        return not self.latest.was_built and (self.latest.was_fused or (self.has_fused and not self.misses))

    def why_missed(self) -> str:
        """Says why the latest logits that were deferred, and that had to be computed, did not fuse."""
        return _TOO_COSTLY if self.latest.was_not_worth_it else _WAS_READ

    def is_paused(self) -> bool:
        """Takes stock of the latest deferral. From the second miss in a row on, each pause is 4 times the last."""
        if self.latest.was_built:
            self.misses += 1
            self.pause = 4 ** (self.misses - 2) if self.misses > 1 else 0
        elif self.latest.was_fused:
            self.misses, self.has_fused = 0, True
        self.latest = loss.Usage(was_not_worth_it=self.latest.was_not_worth_it)
        return self.pause > 0


def _ending_loans(original: Function) -> Function:
    """Gives deferred logits their copy of a weight before FSDP frees it, which it does by resizing its storage."""

    @wraps(original)
    def resize_(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            loans.end_for(self)
        return original(self, *args, **kwargs)

    vars(resize_)["_autopatch_ends_loans"] = True
    return resize_


@wraps(torch._C._to_dlpack)
def _to_dlpack(tensor: Tensor) -> Any:
    """Builds a deferred tensor before exporting it, as torch's ``to_dlpack`` reads memory without an operator."""
    return torch._C._to_dlpack(tensor.plain() if isinstance(tensor, Deferred) else tensor)


def _deferral_passes(rule: str, origin: loss.Origin, to_loss: Function) -> bool:
    """For ``--check``, says whether the model's steps from logits to loss agree on deferred and on plain logits."""
    if isinstance(origin.hidden_states, Deferred):  # under --cp, building the logits is a collective
        return True

    def side(linear: Function) -> Function:
        def run(hidden_states: Tensor, weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
            logits = linear(hidden_states, weight, bias)
            return {"loss": to_loss(logits), "logits": logits.detach() * 1.0}

        return run

    given = zip((origin.hidden_states, *origin.head[1:]), origin.needs_gradient, strict=True)
    operands = tuple(None if part is None else part.detach().requires_grad_(needed) for part, needed in given)
    return context.passes_check(rule, side(loss.linear), side(F.linear), operands, {})


def _checked(rule: str, task: chunks.Task, *args: Any) -> Any:
    """Computes the losses and gradients by the chunked kernel, or by the plain formula if that fails ``--check``."""
    # A shard's kernel communicates, so its caller checks it.
    passes = task.shard is not None or context.passes_check(rule, *_KERNEL_AND_REFERENCE, (task, *args), {})
    return (chunks.losses_and_gradients if passes else chunks.by_formula)(task, *args)


def _named(compute: Function) -> Function:
    """Makes ``compute`` return a dict, so that ``--check`` can name the result that differs."""

    def named(task: chunks.Task, needed: Any, grad_output: Tensor | None = None) -> dict[str, Any]:
        losses, gradients = compute(task, needed, grad_output)
        gradients = [None if gradient is None else gradient.to(losses.dtype) for gradient in gradients]
        return {"losses": losses, "gradient": dict(zip(chunks.Head._fields, gradients, strict=True))}

    return named


_KERNEL_AND_REFERENCE = _named(chunks.losses_and_gradients), _named(chunks.by_formula)


def why_too_few(hidden_states: Tensor, weight: Tensor) -> str:
    """Says why an output layer's logits are too small for the kernel to gain anything, or returns ""."""
    vocab_size, hidden_size = weight.shape
    is_enough = (
        vocab_size > WIDEST_MLP * hidden_size and hidden_states.numel() * vocab_size >= FEWEST_LOGITS * hidden_size
    )
    return "" if is_enough else "it had too few logits to gain from it"


def why_not_worth_it(*operands: Tensor) -> str:
    """Says why the logits of (hidden_states, weight[, bias]) should not be deferred, or returns "" if they should."""
    hidden_states, weight = operands[:2]
    if hidden_states.shape[-1:] != weight.shape[1:] or len(set(map(devices.matmul_dtype, operands))) > 1:
        return "its input does not fit its output layer"
    # The kernel holds the weight's gradient from forward on, which would then be larger than the logits.
    return "it had fewer tokens than its hidden size" if hidden_states.numel() < weight.size(1) ** 2 else ""
