"""Runs a module that cannot be split as one piece: its own code on whole sequences, and each child split if it can be.

A child that cannot be split either is run in the same way, so only the smallest part that mixes tokens stays whole.
Code that has not been proven always sees true values for the whole sequence, so it is right whatever it does.

A trusted library's code gets ``Whole`` tensors, which are gathered only if it reads them, so a layer's residual stream
stays split. Any other code, and any hook, may read a tensor on one rank alone or keep it for later, when a gather would
hang. It gets plain tensors, and plain gradients.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels.deferred import Deferred
from autopatch.parallel.split import Collective
from autopatch.patches import whole
from autopatch.patches.transformers.context_parallel import RULE, copies, forwards, recorded, scope, verdicts
from autopatch.patches.transformers.context_parallel.proof import Proven
from autopatch.patches.transformers.context_parallel.splitter import Splitter
from autopatch.patches.transformers.context_parallel.tokens import (
    Arguments,
    Tokens,
    is_for_attention,
    map_tensors,
    tensors_in,
)

_REPLAYED = "it runs without gradients in a training step, so backward may run it again outside --cp"


class SequenceFirst(Tokens):
    """The tokens of an input that is [seq, batch, ...]."""

    def dim_of(self, tensor: Tensor) -> int | None:
        return 0 if tensor.shape[:2] == (self.length, self.batch) else super().dim_of(tensor)

    def is_flat(self, tensor: Tensor) -> bool:
        return False


def layout_of(tensor: Any, tokens: Tokens) -> Tokens | None:
    """Returns how a module's first argument holds the batch's tokens, or None if it does not seem to.

    A size may equal the length by chance. That is harmless, as the dry run proves the dimension that will be cut.
    """
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        return None
    if tensor.dim() == 2:
        return Tokens(1, len(tensor)) if len(tensor) == tokens.batch * tokens.length else None
    layouts = Tokens(*tokens), SequenceFirst(*tokens)
    return next((layout for layout in layouts if layout.dim_of(tensor) is not None), None)


class WholeScope(scope.Scope):
    """The scope of one call of a module whose own code runs on whole sequences."""

    def __init__(self, splitter: Splitter, module: nn.Module, tokens: Tokens) -> None:
        self._splitter, self._module, self._tokens = splitter, module, tokens
        self._is_foreign = splitter.verdicts.is_foreign(module) or _has_unknown_attention(module)
        self._gathers = self._is_foreign or splitter.hook_inside(module) is not None

    @contextmanager
    def entered(self) -> Iterator[None]:
        is_chancy = self._is_foreign and self._splitter.call.may_differ_by_chance
        with (
            forwards.replaced(forwards.children_of(self._module), self._child),
            _seeded_python(self._splitter.next_seed()) if is_chancy else nullcontext(),
            super().entered(),
        ):
            yield

    def run(self, forward: Function, arguments: Arguments, gathers_outputs: bool) -> Any:
        """Calls the module. With ``gathers_outputs``, its results are plain tensors."""
        if self._gathers:
            arguments = arguments.edited(lambda _name, value: _gathered(value))
        _gathered(copies.shared_dicts(arguments))  # or recomputation would find gathered what this pass finds sharded
        with (
            verdicts.watching_for_state(self._module) if self._is_foreign else nullcontext(),
            self.entered(),
            recorded.passed_through(self._module, whole.gathered),
        ):
            output = arguments.pass_to(forward)
        _gathered([item for item in vars(self._module).values() if isinstance(item, Tensor)])
        if self._is_foreign:
            self._splitter.compare_ranks(self._module, next(tensors_in(output), None))
        if gathers_outputs:
            output, _ = _gathered(output), _gathered(arguments.values)  # it may have stored some in an argument
        return map_tensors(_with_plain_gradient, output) if self._gathers else output

    def _child(self, child: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        if scope.current() is not self:
            return forward(*args, **kwargs)
        splitter, arguments = self._splitter, Arguments.of(type(child).forward, args, kwargs)
        is_input = not is_for_attention(next(iter(arguments.values), ""))
        if (tokens := layout_of(arguments.first, self._tokens) if is_input else None) is None:
            return WholeScope(splitter, child, self._tokens).run(forward, arguments, self._gathers)
        if splitter.call.is_training_step and not torch.is_grad_enabled() and not _is_in_checkpoint():
            verdict: Proven | str = _REPLAYED
        else:
            verdict = _as_part(splitter.verdict(child, forward, arguments, tokens, self._is_foreign))
        if isinstance(verdict, str):
            outcomes.count_layer(RULE, type(child).__name__, verdict)
            with splitter.work.whole(child, verdict):
                return WholeScope(splitter, child, self._tokens).run(forward, arguments, self._gathers)
        # A norm or an activation is not worth a gather. Recomputation must choose as the forward pass did.
        has_shards = any(map(whole.is_sharded, tensors_in(arguments.values)))
        if splitter.is_worth_splitting.setdefault(child, verdict.is_heavy or has_shards):
            if self._is_foreign:
                splitter.compare_ranks(self._module, arguments.first)
            return splitter.split(child, forward, arguments, tokens, verdict, self._gathers)
        with scope.Scope().entered():
            return arguments.edited(lambda _name, value: _gathered(value)).pass_to(forward)


def _as_part(verdict: Proven | str) -> Proven | str:
    """Adds the doubts that do not arise for a layer, whose caller only passes its result on."""
    if isinstance(verdict, str):
        return verdict
    if verdict.writes_inputs:
        return "it changes its input in place"
    # For example, it pools tokens in blocks that are longer than the dry run.
    has_tokens = verdict.plan.output_dims and None not in verdict.plan.output_dims
    return verdict if has_tokens else "it does not return one result for each token"


def _has_unknown_attention(module: nn.Module) -> bool:
    """Says whether the module may call an attention function that is the script's own, or compiled."""
    name = getattr(vars(module).get("config"), "_attn_implementation", None)
    return "is_causal" in vars(module) and name not in (None, "eager", "sdpa")


def _gathered(value: Any) -> Any:
    if not isinstance(value, MutableMapping | list):
        return map_tensors(whole.gathered, value)
    for tensor in tensors_in(value):  # others may hold this container, so it must not be copied
        if isinstance(tensor, whole.Whole):
            tensor.resolved()
    return value


def _with_plain_gradient(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad or isinstance(tensor, Deferred):
        return tensor
    return Collective.apply(
        lambda x: (x.detach(),), lambda x: (x.resolved() if isinstance(x, Deferred) else x.detach(),), tensor
    )[0]


def _is_in_checkpoint() -> bool:
    """Says whether torch's reentrant checkpoint is running, whose recomputation gets its scope back."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


@contextmanager
def _seeded_python(seed: int) -> Iterator[None]:
    """Makes Python and NumPy draw the same numbers on all ranks, which must all call the same children."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
