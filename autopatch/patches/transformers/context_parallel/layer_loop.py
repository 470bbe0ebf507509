"""Takes over a language model's layers. Each runs on shards if it can, or else part by part (``descent``)."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.parallel.split import Split
from autopatch.patches import context, whole
from autopatch.patches.transformers import versions
from autopatch.patches.transformers.context_parallel import (
    RULE,
    caches,
    copies,
    descent,
    forwards,
    proof,
    scope,
)
from autopatch.patches.transformers.context_parallel.call import ModelCall
from autopatch.patches.transformers.context_parallel.splitter import Splitter, refusal
from autopatch.patches.transformers.context_parallel.tokens import (
    Arguments,
    Tokens,
    is_for_attention,
    map_tensors,
    tensors_in,
)

__all__ = ["LayerLoopScope", "min_length", "norms_of", "refusal"]


def norms_of(model: nn.Module) -> list[nn.Module]:
    """Returns the norms among the model's children. If the final norm runs on shards too, so can the loss."""
    return [child for child in model.children() if type(child).__name__.endswith("Norm")]


def min_length(group: dist.ProcessGroup) -> int:
    """Returns the shortest sequence length that the group splits."""
    return max(proof.MIN_LENGTH, int(group.size()))


class LayerLoopScope(scope.CallScope):
    """The scope of one ``forward`` of the model that owns the layers, in which each layer is split if it can be."""

    def __init__(self, call: ModelCall, layers: list[nn.Module], norms: list[nn.Module], tokens: Tokens) -> None:
        super().__init__(call, tokens)
        self.layers, self.norms = layers, norms
        self._splitter = Splitter(call, layers, norms)
        self._reseeded: nn.Module | None = None  # a whole layer that gave each rank other random numbers
        self._first_layer: nn.Module | None = None
        self._dicts: dict[int, MutableMapping[Any, Any]] = {}  # those that the layers share
        self._shares_kv = bool(getattr(call.model.config.get_text_config(), "num_kv_shared_layers", 0))
        inner = {part for layer in layers for part in layer.modules() if part is not layer}
        # A hook or output_hidden_states may keep a layer's output for one rank to read, too late for a collective.
        self._gathers_outputs = bool(call.hooked - inner) or call.wants_hidden_states

    @contextmanager
    def entered(self) -> Iterator[None]:
        try:
            with forwards.replaced(self.layers + self.norms, self._forward), super().entered():
                yield
        finally:
            self._splitter.end_of_pass()

    def finish(self) -> None:
        """Ends the forward pass, and says what ran whole."""
        for tensor in tensors_in(list(self._dicts.values())):  # the model may return them to the script
            whole.gathered(tensor)
        self._dicts.clear()
        if self._reseeded is None and self._splitter.diverged is not None:
            cause = "it computes other values on each of the ranks that share a sequence. Seed them all alike"
            raise refusal(self.call.model, self._splitter.diverged, cause)
        if self._reseeded is not None:  # as Reformer's do: the ranks' hidden states differ, and cannot share one loss
            if self._splitter.has_split or self.call.inputs_differ:
                cause = "it seeds torch differently on each rank, but the ranks that share a sequence must draw alike"
                raise refusal(self.call.model, self._reseeded, cause)
            self.call.was_split = False
        self._splitter.work.finish(self.tokens.length)
        if not self._splitter.has_split:
            name = type(self.call.model).__name__
            context.warn(f"--cp can split nothing in the layers of {name}, so every rank runs all of them.")

    def _tokens_of(self, hidden_states: Any) -> Tokens | None:
        """Returns the batch size and sequence length of a layer's input, or None if that cannot be split."""
        if not isinstance(hidden_states, Tensor) or hidden_states.dim() < 3:
            return None
        # A model may have put image tokens before the text's.
        if hidden_states.dim() == 3 and len(hidden_states) == self.tokens.batch:
            tokens = Tokens(*hidden_states.shape[:2])
            return tokens if tokens.length >= min_length(self.call.group) and tokens.length != tokens.batch else None
        return descent.layout_of(hidden_states, self.tokens)

    def _forward(self, layer: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(type(layer).forward, args, kwargs)
        tokens, is_norm = self._tokens_of(arguments.first), layer in self.norms
        if is_norm and not (isinstance(arguments.first, whole.Whole) and arguments.first.is_pending):
            return forward(*args, **kwargs)
        if tokens is None or scope.current() is not self:
            outcomes.count_layer(RULE, type(layer).__name__, "its input is not the batch's sequences")
            return forward(*args, **kwargs)
        if self._shares_kv and caches.is_given(arguments.values) and versions.shares_kv_through_cache(layer):
            raise refusal(self.call.model, layer, "it shares keys and values through the cache. Upgrade transformers")
        arguments = self._agreed(layer, arguments.edited(lambda _name, value: caches.left_out(value)), tokens)
        self._dicts.update({id(shared): shared for shared in copies.shared_dicts(arguments).values()})
        verdict = self._splitter.verdict(layer, forward, arguments, tokens)
        if not isinstance(verdict, str):
            return self._splitter.split(layer, forward, arguments, tokens, verdict, self._gathers_outputs)
        outcomes.count_layer(RULE, type(layer).__name__, verdict)
        seed = torch.initial_seed()
        with self._splitter.work.whole(layer, verdict):
            output = descent.WholeScope(self._splitter, layer, tokens).run(forward, arguments, self._gathers_outputs)
        if seed != torch.initial_seed() and len(set(self._splitter.verdicts.of_all_ranks(torch.initial_seed()))) > 1:
            self._reseeded = layer
            return map_tensors(whole.gathered, output)
        return output

    def _agreed(self, layer: nn.Module, arguments: Arguments, tokens: Tokens) -> Arguments:
        """Gives the first layer each token as its own rank computed it, if the ranks have drawn different numbers."""
        split = Split.even(self.call.group, tokens.length)
        if self._first_layer is None:
            self._first_layer = layer
            self.call.inputs_differ |= self.call.may_differ_by_chance and whole.differs(arguments.first, split)
        if not (self.call.inputs_differ and layer is self._first_layer):
            return arguments

        def own_tokens(tensor: Tensor) -> Tensor:
            if (dim := tokens.dim_of(tensor)) is None or not (tensor is arguments.first or tensor.requires_grad):
                return tensor
            return whole.joined(whole.shard_of(tensor, split, dim, True), split, dim)

        self.call.was_split = True
        return arguments.edited(lambda name, x: x if is_for_attention(name) else map_tensors(own_tokens, x))
