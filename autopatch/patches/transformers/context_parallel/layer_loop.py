"""One call of a language model's layers, each of which takes its shard of its arguments."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.errors import AutopatchError
from autopatch.base.types import Function
from autopatch.kernels.memo import TensorMemo
from autopatch.parallel import gradients, random
from autopatch.parallel.split import Split
from autopatch.patches import context
from autopatch.patches.transformers.context_parallel import RULE, caches, proof, recorded, scope, whole
from autopatch.patches.transformers.context_parallel.attention import FLAT, Findings, InShard
from autopatch.patches.transformers.context_parallel.call import ModelCall
from autopatch.patches.transformers.context_parallel.tokens import (
    Arguments,
    Tokens,
    is_for_attention,
    mapped,
    tensors_in,
)
from autopatch.patches.transformers.context_parallel.verdicts import LayerVerdicts

_SUPPORTED = (
    "--cp splits models whose layers mix tokens only through transformers' attention interface. "
    "Run this one without --cp."
)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Its own, and not those of a model inside it."""
    from transformers import GradientCheckpointingLayer, PreTrainedModel

    def find(parent: nn.Module, by_class: bool) -> Iterator[nn.Module]:
        for child in parent.children():
            is_listed = isinstance(parent, nn.ModuleList) and next(child.children(), None) is not None
            if isinstance(child, GradientCheckpointingLayer) if by_class else is_listed:
                yield child
            elif not isinstance(child, PreTrainedModel):
                yield from find(child, by_class)

    found = list(find(model, True))
    if not found and not any(isinstance(part, PreTrainedModel) for part in model.modules() if part is not model):
        found = list(find(model, False))
    return list(dict.fromkeys(found))


def has_layers(model: nn.Module) -> bool:
    """Its own, or those of a model inside it."""
    from transformers import PreTrainedModel

    return any(isinstance(part, PreTrainedModel) and layers_of(part) for part in model.modules())


def norms_of(model: nn.Module) -> list[nn.Module]:
    """The one after the last layer, if it is split too, lets the loss take shards."""
    return [child for child in model.children() if type(child).__name__.endswith("Norm")]


def shortest(group: Any) -> int:
    return max(proof.SHORTEST, int(group.size()))


def _about(model: Any, part: nn.Module) -> str:
    name = next((name for name, module in model.named_modules() if module is part), "")
    place = f'layer "{name}" ({type(part).__name__})' if name else type(part).__name__
    return f'model type "{model.config.model_type}", {place}'


def refusal(model: Any, part: nn.Module, cause: str) -> AutopatchError:
    return context.refusal(RULE, f"{_about(model, part)}: {cause}.\n  {_SUPPORTED}")


class InLayerLoop(scope.Scope):
    def __init__(self, call: ModelCall, layers: list[nn.Module], norms: list[nn.Module], tokens: Tokens) -> None:
        self.call, self.layers, self.norms, self.tokens = call, layers, norms, tokens
        setting = call.model.config._attn_implementation, recorded.names(layers[0])
        self._verdicts = LayerVerdicts(layers + norms, call.group.size(), setting)
        self._shards = TensorMemo()  # of what all layers are given, such as rotary tables
        self._wholes: dict[int, tuple[Tensor, Tensor]] = {}  # a whole argument, and what takes its gradient's mean
        self._doubts: dict[nn.Module, str] = {}
        self._first_split: nn.Module | None = None
        inner = {part for layer in layers for part in layer.modules() if part is not layer}
        # A hook could keep a layer's result, to read it later on one rank.
        self._is_watched = bool(call.hooked - inner) or call.wants_hidden_states

    @contextmanager
    def entered(self) -> Iterator[None]:
        """For this long only, so that a model copies and pickles as before. Hooks and FSDP stay outside the split."""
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
        model, is_stock = self.call.model, not (self._verdicts.has_foreign_code or self.call.hooked)
        if self._first_split is None and (is_stock or not self._doubts):
            layer = next(iter(self._doubts), self.layers[0])
            raise refusal(model, layer, self._doubts.get(layer, "its input does not have the batch first"))
        for cause, layer in {cause: layer for layer, cause in reversed(self._doubts.items())}.items():
            count = sum(other == cause for other in self._doubts.values())
            others = f" and {count - 1} more" * (count > 1)
            context.warn(f"under --cp, {_about(model, layer)}{others}: {cause}, so it runs whole on every rank.")

    def _tokens_of(self, hidden_states: Any) -> Tokens | None:
        if not isinstance(hidden_states, Tensor) or hidden_states.dim() < 3:
            return None
        if hidden_states.dim() == 3:  # a model may have put image tokens before the text's
            tokens = Tokens(*hidden_states.shape[:2])
            is_long = tokens.length >= shortest(self.call.group) and tokens.length != tokens.batch
            return tokens if tokens.batch == self.tokens.batch and is_long else None
        return self.tokens if self.tokens.dim_of(hidden_states) else None

    def _forward(self, layer: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Arguments.of(type(layer).forward, args, kwargs)
        tokens = self._tokens_of(call.first)
        if layer in self.norms and not (isinstance(call.first, whole.Whole) and call.first.is_pending):
            return forward(*args, **kwargs)
        if tokens is None or scope.current() is not self:
            outcomes.count_layer(RULE, type(layer).__name__, "its input is not the batch's sequences")
            return forward(*args, **kwargs)
        call = call.edited(lambda _name, value: caches.left_out(value))
        for name, value in call.values.items():  # the probe must not be what gathers, say, an encoder's result
            for tensor in tensors_in(value):
                if isinstance(tensor, whole.Whole) and (is_for_attention(name) or tokens.dim_of(tensor) is None):
                    tensor.resolved()
        verdict = self._verdict(layer, forward, call, tokens)
        if not isinstance(verdict, str):
            return self._split(layer, forward, call, tokens, verdict)
        if layer not in self.norms:
            self._doubts[layer] = verdict
            outcomes.count_layer(RULE, type(layer).__name__, verdict)
        with scope.Scope().entered():
            return call.edited(lambda _name, value: mapped(whole.gathered, value)).given_to(forward)

    def _verdict(self, layer: nn.Module, forward: Function, call: Arguments, tokens: Tokens) -> Findings | str:
        hooked = self.call.hooked and [
            part for part in layer.modules() if part in self.call.hooked and part is not layer
        ]
        try:
            verdict = f"a hook on its {type(hooked[0]).__name__} would see one rank's tokens" if hooked else None
            found = verdict or self._verdicts.on(layer, forward, call, tokens)
        except proof.Unsplittable as cause:
            raise refusal(self.call.model, layer, str(cause)) from None
        shares_a_dict = any(
            isinstance(x, MutableMapping) and not is_for_attention(name) for name, x in call.values.items()
        )
        if isinstance(found, str) and shares_a_dict:  # in which the other layers leave shards
            raise refusal(self.call.model, layer, found)
        return found

    def _split(self, layer: nn.Module, forward: Function, call: Arguments, tokens: Tokens, findings: Findings) -> Any:
        split, region = Split.even(self.call.group, tokens.length), self.call.region
        place, own = InShard(layer, region, split, tokens.batch, findings), tokens._replace(length=len(split.own))
        if self._first_split is None:
            self._first_split, self.call.was_split = layer, True
            self.call.inputs_differ |= self.call.may_have_drawn_apart and whole.differs(call.first, split)

        def cut(tensor: Tensor) -> Tensor:
            if (dim := tokens.dim_of(tensor)) is None:
                return self._shared(tensor)
            if tensor is call.first or tensor.requires_grad:
                is_own = self.call.inputs_differ and layer is self._first_split
                return gradients.entering(whole.shard_of(tensor, split, dim, is_own))
            shard = self._shards.get(tensor, (split, dim), partial(whole.shard_of, tensor, split, dim))
            place.wholes[id(shard)] = shard, tensor
            return shard

        def join(tensor: Tensor, dim: int | None) -> Tensor:
            if dim == FLAT:
                return split.gather(tensor.unflatten(0, own), 1).flatten(0, 1)
            if dim is None:
                return tensor
            return split.gather(tensor, dim) if self._is_watched else whole.joined(tensor, split, dim)

        def join_record(tensor: Tensor) -> Tensor:
            dim = FLAT if own.is_flat(tensor) else own.dim_of(tensor)
            return whole.gathered(join(tensor, dim))

        shards = call.edited(lambda name, value: mapped(self._shared if is_for_attention(name) else cut, value))
        generator = random.of_own_shard(split.rank, call.first.device) if layer.training else nullcontext()
        with (
            generator,
            place.running(shards.first) as (first, close),
            recorded.passed_through(layer, lambda tensor: join_record(close(tensor))),
        ):
            output = mapped(close, shards.with_first(first).given_to(forward))
        outcomes.count_layer(RULE, type(layer).__name__)
        if len(list(tensors_in(output))) != len(findings.dims):
            raise refusal(self.call.model, layer, "it gave other results than it did when it was proven")
        dims = iter(findings.dims)
        return mapped(lambda tensor: join(tensor, next(dims)), output)

    def _shared(self, tensor: Tensor) -> Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        if id(tensor) not in self._wholes:
            self._wholes[id(tensor)] = tensor, self.call.region.shared(tensor)
        return self._wholes[id(tensor)][1]
