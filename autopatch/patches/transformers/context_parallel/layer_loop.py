"""Runs a language model's layers on shards: cuts each layer's arguments along the sequence, and joins its outputs."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.errors import AutopatchError
from autopatch.base.types import Function
from autopatch.kernels.memo import TensorMemo
from autopatch.parallel import gradients, random
from autopatch.parallel.split import Split
from autopatch.patches import context
from autopatch.patches.transformers import versions
from autopatch.patches.transformers.context_parallel import RULE, caches, proof, recorded, scope, whole
from autopatch.patches.transformers.context_parallel.attention import FLAT, ShardScope, SplitPlan
from autopatch.patches.transformers.context_parallel.call import ModelCall
from autopatch.patches.transformers.context_parallel.tokens import (
    Arguments,
    Tokens,
    is_for_attention,
    map_tensors,
    tensors_in,
)
from autopatch.patches.transformers.context_parallel.verdicts import LayerVerdicts

_SUPPORTED = (
    "--cp splits models whose layers mix tokens only through transformers' attention interface. "
    "Run this one without --cp."
)


def norms_of(model: nn.Module) -> list[nn.Module]:
    """Returns the norms among the model's children. If the final norm runs on shards too, so can the loss."""
    return [child for child in model.children() if type(child).__name__.endswith("Norm")]


def min_length(group: dist.ProcessGroup) -> int:
    """Returns the shortest sequence length that the group splits."""
    return max(proof.MIN_LENGTH, int(group.size()))


def _describe(model: Any, part: nn.Module) -> str:
    name = next((name for name, module in model.named_modules() if module is part), "")
    place = f'layer "{name}" ({type(part).__name__})' if name else type(part).__name__
    return f'model type "{model.config.model_type}", {place}'


def refusal(model: Any, part: nn.Module, cause: str) -> AutopatchError:
    """Returns the error for a part of a model that ``--cp`` cannot run."""
    return context.refusal(RULE, f"{_describe(model, part)}: {cause}.\n  {_SUPPORTED}")


class LayerLoopScope(scope.Scope):
    """The scope of one ``forward`` of the model that owns the layers, in which each layer is split if it can be."""

    def __init__(self, call: ModelCall, layers: list[nn.Module], norms: list[nn.Module], tokens: Tokens) -> None:
        self.call, self.layers, self.norms, self.tokens = call, layers, norms, tokens
        setting = call.model.config._attn_implementation, recorded.names(layers[0])
        self._verdicts = LayerVerdicts(layers + norms, call.group.size(), setting)
        self._shards = TensorMemo()  # shards of the tensors that all layers get, such as rotary cos and sin
        self._wholes: dict[int, tuple[Tensor, Tensor]] = {}  # id -> (unsharded argument, its copy from _shared)
        self._why_whole: dict[nn.Module, str] = {}  # for each layer that was not split, the reason
        self._first_split: nn.Module | None = None
        self._shares_kv = bool(getattr(call.model.config.get_text_config(), "num_kv_shared_layers", 0))
        inner = {part for layer in layers for part in layer.modules() if part is not layer}
        # A hook or output_hidden_states may keep a layer's output for one rank to read, too late for a collective.
        self._gathers_outputs = bool(call.hooked - inner) or call.wants_hidden_states

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Replaces each layer's ``forward`` for the length of the block, so that the model still copies and pickles.

        Hooks and FSDP run around ``forward``, and so see whole sequences.
        """
        parts = self.layers + self.norms
        own = [vars(layer).get("forward") for layer in parts]
        for layer in parts:
            vars(layer)["forward"] = partial(self._forward, layer, layer.forward)
        try:
            with super().entered():
                yield
        finally:
            self._wholes.clear()
            self._verdicts.end_of_pass()
            for layer, forward in zip(parts, own, strict=True):
                vars(layer).pop("forward")
                if forward is not None:
                    vars(layer)["forward"] = forward

    def finish(self) -> None:
        """Warns of the layers that were not split. Raises if none was, unless custom code or hooks may be the cause."""
        model, is_stock = self.call.model, not (self._verdicts.has_foreign_code or self.call.hooked)
        if self._first_split is None and (is_stock or not self._why_whole):
            layer = next(iter(self._why_whole), self.layers[0])
            raise refusal(model, layer, self._why_whole.get(layer, "its input does not have the batch first"))
        for cause, layer in {cause: layer for layer, cause in reversed(self._why_whole.items())}.items():
            count = sum(other == cause for other in self._why_whole.values())
            others = f" and {count - 1} more" * (count > 1)
            context.warn(f"under --cp, {_describe(model, layer)}{others}: {cause}, so it runs whole on every rank.")

    def _tokens_of(self, hidden_states: Any) -> Tokens | None:
        """Returns the batch size and sequence length of a layer's input, or None if that cannot be split."""
        if not isinstance(hidden_states, Tensor) or hidden_states.dim() < 3:
            return None
        if hidden_states.dim() == 3:  # a model may have put image tokens before the text's
            tokens = Tokens(*hidden_states.shape[:2])
            is_long = tokens.length >= min_length(self.call.group) and tokens.length != tokens.batch
            return tokens if tokens.batch == self.tokens.batch and is_long else None
        return self.tokens if self.tokens.dim_of(hidden_states) else None

    def _forward(self, layer: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(type(layer).forward, args, kwargs)
        tokens = self._tokens_of(arguments.first)
        if layer in self.norms and not (isinstance(arguments.first, whole.Whole) and arguments.first.is_pending):
            return forward(*args, **kwargs)
        if tokens is None or scope.current() is not self:
            outcomes.count_layer(RULE, type(layer).__name__, "its input is not the batch's sequences")
            return forward(*args, **kwargs)
        if self._shares_kv and caches.is_given(arguments.values) and versions.shares_kv_through_cache(layer):
            raise refusal(self.call.model, layer, "it shares keys and values through the cache. Upgrade transformers")
        arguments = arguments.edited(lambda _name, value: caches.left_out(value))
        for name, value in arguments.values.items():  # gather an encoder's output, say, before the dry run reads it
            for tensor in tensors_in(value):
                if isinstance(tensor, whole.Whole) and (is_for_attention(name) or tokens.dim_of(tensor) is None):
                    tensor.resolved()
        verdict = self._verdict(layer, forward, arguments, tokens)
        if not isinstance(verdict, str):
            return self._split(layer, forward, arguments, tokens, verdict)
        if layer not in self.norms:
            self._why_whole[layer] = verdict
            outcomes.count_layer(RULE, type(layer).__name__, verdict)
        with scope.Scope().entered():
            return arguments.edited(lambda _name, value: map_tensors(whole.gathered, value)).pass_to(forward)

    def _verdict(self, layer: nn.Module, forward: Function, arguments: Arguments, tokens: Tokens) -> SplitPlan | str:
        """Returns the plan for splitting the layer, or the reason that it must run on whole sequences."""
        hooked = self.call.hooked and [
            part for part in layer.modules() if part in self.call.hooked and part is not layer
        ]
        try:
            verdict = f"a hook on its {type(hooked[0]).__name__} would see one rank's tokens" if hooked else None
            found = verdict or self._verdicts.verdict_for(layer, forward, arguments, tokens)
        except proof.Unsplittable as cause:
            raise refusal(self.call.model, layer, str(cause)) from None
        shares_a_dict = any(
            isinstance(x, MutableMapping) and not is_for_attention(name) for name, x in arguments.values.items()
        )
        if isinstance(found, str) and shares_a_dict:  # the other layers leave shards in that dict
            raise refusal(self.call.model, layer, found)
        return found

    def _split(self, layer: nn.Module, forward: Function, arguments: Arguments, tokens: Tokens, plan: SplitPlan) -> Any:
        """Runs the layer on this rank's shard, and returns outputs that have the shape of the whole sequence."""
        split, region = Split.even(self.call.group, tokens.length), self.call.region
        shard_scope, own = ShardScope(layer, region, split, tokens.batch, plan), tokens._replace(length=len(split.own))
        if self._first_split is None:
            self._first_split, self.call.was_split = layer, True
            self.call.inputs_differ |= self.call.may_differ_by_chance and whole.differs(arguments.first, split)

        def cut(tensor: Tensor) -> Tensor:
            if (dim := tokens.dim_of(tensor)) is None:
                return self._shared(tensor)
            if tensor is arguments.first or tensor.requires_grad:
                is_own = self.call.inputs_differ and layer is self._first_split
                return gradients.mark_averaged(whole.shard_of(tensor, split, dim, is_own))
            shard = self._shards.get(tensor, (split, dim), partial(whole.shard_of, tensor, split, dim))
            shard_scope.wholes[id(shard)] = shard, tensor
            return shard

        def join(tensor: Tensor, dim: int | None) -> Tensor:
            if dim == FLAT:
                return split.gather(tensor.unflatten(0, own), 1).flatten(0, 1)
            if dim is None:
                return tensor
            return split.gather(tensor, dim) if self._gathers_outputs else whole.joined(tensor, split, dim)

        def join_record(tensor: Tensor) -> Tensor:
            dim = FLAT if own.is_flat(tensor) else own.dim_of(tensor)
            return whole.gathered(join(tensor, dim))

        shards = arguments.edited(
            lambda name, value: map_tensors(self._shared if is_for_attention(name) else cut, value)
        )
        generator = random.per_rank(split.rank, arguments.first.device) if layer.training else nullcontext()
        with (
            generator,
            shard_scope.running(shards.first) as (first, close),
            recorded.passed_through(layer, lambda tensor: join_record(close(tensor))),
        ):
            output = map_tensors(close, shards.with_first(first).pass_to(forward))
        outcomes.count_layer(RULE, type(layer).__name__)
        if len(list(tensors_in(output))) != len(plan.output_dims):
            raise refusal(self.call.model, layer, "it gave other results than it did when it was proven")
        if shard_scope.attention_calls < plan.attention_calls:
            raise refusal(self.call.model, layer, "it has bypassed the attention interface, unlike when it was proven")
        dims = iter(plan.output_dims)
        return map_tensors(lambda tensor: join(tensor, next(dims)), output)

    def _shared(self, tensor: Tensor) -> Tensor:
        """Returns an unsharded argument in a form whose gradient is averaged over the group, once for all layers."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        if id(tensor) not in self._wholes:
            self._wholes[id(tensor)] = tensor, self.call.region.shared(tensor)
        return self._wholes[id(tensor)][1]
