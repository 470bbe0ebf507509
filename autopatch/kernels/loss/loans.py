"""Lets deferred logits use the output layer's weight in place, and copies it only if they outlive its values.

Logits that are computed after an optimizer step must still be those of the forward pass. Most scripts have dropped them
by then, so the weight is only borrowed. Whatever is about to change it first calls ``end_all``, which gives the loans
that are still alive a copy. A change that comes unannounced is detected, and raises an error.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autopatch.base.errors import AutopatchError
from autopatch.kernels import checksums

_open: weakref.WeakValueDictionary[int, Loan] = weakref.WeakValueDictionary()


def is_possible(weight: Tensor) -> bool:
    """Says whether a change to this weight could be detected."""
    is_plain = type(weight) in (Tensor, nn.Parameter) and checksums.can_sum(weight)
    return is_plain and not (weight.is_inference() or torch.is_inference_mode_enabled())


class Loan:
    """Holds a weight's present values as ``values``, which shares the weight's memory until the loan ends."""

    def __init__(self, weight: Tensor) -> None:
        self.values = weight.detach()
        self.is_trained = weight.requires_grad
        self._version, self._bytes = weight._version, weight.untyped_storage().nbytes()
        self._checksums = checksums.of_rows(self.values)
        _end_before_every_optimizer_step()
        _open[id(self)] = self

    def _is_freed(self) -> bool:
        return self.values.untyped_storage().nbytes() < self._bytes

    def end(self, copies: dict[object, Tensor]) -> None:
        """Moves ``values`` to memory of its own. Loans of one weight share a copy, through ``copies``."""
        if _open.pop(id(self), None) is None or self._is_freed():
            return
        key = self.values.untyped_storage()._cdata, self.values.storage_offset(), self.values.shape
        with torch.inference_mode(False):
            if key not in copies:
                copies[key] = self.values.clone()
            self.values.data, self._bytes = copies[key], self.values.nbytes

    def verify(self, *, thoroughly: bool = True) -> None:
        """Raises if the weight has changed. To see a write through ``.data`` takes a pass over it, and a host sync."""
        is_suspect = thoroughly or self.values._version != self._version
        if self._is_freed() or (is_suspect and not torch.equal(checksums.of_rows(self.values), self._checksums)):
            raise AutopatchError(
                "autopatch: the output layer's weight was modified after the forward pass, and the fused loss had not "
                "computed that pass's logits yet. Read them before you modify the weight, as with `logits + 0`, or "
                "run with --disable 'kernels*.loss'."
            )


def end_all(*_hook_arguments: Any) -> None:
    """Ends the loans of all weights that an optimizer may change."""
    if not torch.compiler.is_compiling():
        _end(lambda loan: loan.is_trained)


def end_for(storage: torch.UntypedStorage) -> None:
    """Ends the loans of the weights in a storage that is about to be freed."""
    _end(lambda loan: loan.values.untyped_storage()._cdata == storage._cdata)


def end_after_backward() -> None:
    """Calls ``end_all`` when the running backward pass is over, as a script may then update its weights by hand."""
    if _open:
        torch.autograd.Variable._execution_engine.queue_callback(end_all)


def _end(is_concerned: Callable[[Loan], bool]) -> None:
    copies: dict[object, Tensor] = {}
    for reference in _open.valuerefs():  # a list, as another thread may open a loan meanwhile
        if (loan := reference()) is not None and is_concerned(loan):
            loan.end(copies)


@cache
def _end_before_every_optimizer_step() -> None:
    register_optimizer_step_pre_hook(end_all)
