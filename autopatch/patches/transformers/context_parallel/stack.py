"""One call of a language model's layers, each of which takes its shard of its arguments."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from autopatch.engine import outcomes
from autopatch.engine.errors import AutopatchError
from autopatch.kernels.memo import TensorMemo
from autopatch.parallel import random
from autopatch.parallel.split import Split
from autopatch.patches import context
from autopatch.patches.arguments import Function
from autopatch.patches.transformers.context_parallel import RULE, caches, indexer, probe, recorded, scope, whole
from autopatch.patches.transformers.context_parallel.attention import Findings, InShard
from autopatch.patches.transformers.context_parallel.tokens import (
    Arguments,
    Tokens,
    is_for_attention,
    mapped,
    tensors_in,
)

_SUPPORTED = (
    "--cp splits models whose layers mix tokens only through transformers' attention interface. "
    "Run this one without --cp."
)
_LIBRARIES = ("transformers.", "torch.", "accelerate.", "peft.")
_proven: WeakKeyDictionary[nn.Module, dict[object, Findings]] = WeakKeyDictionary()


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


def norms_of(model: nn.Module) -> list[nn.Module]:
    """The one after the last layer, if it is split too, lets the loss take shards."""
    return [child for child in model.children() if type(child).__name__.endswith("Norm")]


def shortest(group: Any) -> int:
    return max(probe.SHORTEST, int(group.size()))


def refusal(model: Any, part: nn.Module, cause: str) -> AutopatchError:
    name = next((name for name, module in model.named_modules() if module is part), "")
    place = f'layer "{name}" ({type(part).__name__})' if name else type(part).__name__
    return context.refusal(RULE, f'model type "{model.config.model_type}", {place}: {cause}.\n  {_SUPPORTED}')


def _has_scripts_hooks(module: nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values(), *module._backward_hooks.values()]
    return any(not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_LIBRARIES) for hook in hooks)


def _is_watched(parent: nn.Module, layers: set[nn.Module]) -> bool:
    """Whether a hook could keep a layer's result, to read it later on one rank."""
    children = () if parent in layers else parent.children()
    return _has_scripts_hooks(parent) or any(_is_watched(child, layers) for child in children)


@dataclass
class InStack(scope.Scope):
    outermost: Any
    layers: list[nn.Module]
    norms: list[nn.Module]
    group: Any
    tokens: Tokens
    was_split: bool = False
    _shared: probe.Shared = field(default_factory=dict)
    _shards: TensorMemo = field(default_factory=TensorMemo)  # of what all layers are given, such as rotary tables

    @contextmanager
    def entered(self) -> Iterator[None]:
        """For this long only, so that a model copies and pickles as before. Hooks and FSDP stay outside the split."""
        parts = self.layers + self.norms
        own = [vars(layer).get("forward") for layer in parts]
        is_watched = bool(nn.modules.module._global_forward_hooks) or _is_watched(self.outermost, set(self.layers))
        for layer in parts:
            vars(layer)["forward"] = partial(self._forward, layer, layer.forward, is_watched)
        try:
            with super().entered():
                yield
        finally:
            self._shared.clear()
            for layer, forward in zip(parts, own, strict=True):
                vars(layer).pop("forward")
                if forward is not None:
                    vars(layer)["forward"] = forward

    def _tokens_of(self, hidden: Any) -> Tokens | None:
        if not isinstance(hidden, Tensor) or hidden.dim() < 3:
            return None
        if hidden.dim() == 3:  # a model may have put image tokens before the text's
            tokens = Tokens(*hidden.shape[:2])
            return tokens if tokens.batch == self.tokens.batch and tokens.length >= shortest(self.group) else None
        return self.tokens if self.tokens.dim_of(hidden) else None

    def _forward(self, layer: nn.Module, forward: Function, is_watched: bool, /, *args: Any, **kwargs: Any) -> Any:
        call = Arguments.of(type(layer).forward, args, kwargs)
        tokens = self._tokens_of(call.first)
        if layer in self.norms and not (isinstance(call.first, whole.Whole) and call.first.is_pending):
            return forward(*args, **kwargs)
        if tokens is None or scope.current() is not self:
            outcomes.count_layer(RULE, type(layer).__name__, "its input is not the batch's sequences")
            return forward(*args, **kwargs)
        call = call.edited(lambda _name, value: caches.left_out(value))
        try:
            findings = self._prove(layer, forward, call, tokens)
        except probe.Unsplittable as cause:
            if layer in self.norms:
                return forward(*args, **kwargs)
            raise refusal(self.outermost, layer, str(cause)) from cause.__cause__
        split = Split.even(self.group, tokens.length)
        place, own = InShard(split, tokens.batch, findings), tokens._replace(length=len(split.own))

        def cut(tensor: Tensor) -> Tensor:
            if (dim := tokens.dim_of(tensor)) is None:
                return tensor
            if tensor is call.first or tensor.requires_grad:
                return whole.shard_of(tensor, split, dim)
            shard = self._shards.get(tensor, (split, dim), partial(whole.shard_of, tensor, split, dim))
            place.wholes[id(shard)] = shard, tensor
            return shard

        def join(tensor: Tensor) -> Tensor:
            if own.is_flat(tensor):
                return split.gather(tensor.unflatten(0, own), 1).flatten(0, 1)
            if (dim := own.dim_of(tensor)) is None:
                return tensor
            return split.gather(tensor, dim) if is_watched else whole.joined(tensor, split, dim)

        shards = call.edited(lambda name, value: value if is_for_attention(name) else mapped(cut, value))
        generator = random.of_own_shard(split.rank, call.first.device) if layer.training else nullcontext()
        with recorded.passed_through(layer, join), place.entered(), generator:
            output = shards.given_to(forward)
        self.was_split = True
        outcomes.count_layer(RULE, type(layer).__name__)
        return mapped(join, output)

    def _prove(self, layer: nn.Module, forward: Function, call: Arguments, tokens: Tokens) -> Findings:
        # Which arguments are cut goes by their shapes, and so may change with the batch.
        # Whether there is a mask differs between groups, and a part that FSDP shards needs all of them to call it.
        ignores_masks = any(isinstance(part, FSDPModule) for part in layer.modules() if part is not layer)
        given = frozenset(
            (name, *(tokens.dim_of(part) for part in tensors_in(value) if not is_for_attention(name)))
            for name, value in call.values.items()
            if value is not None and not (ignores_masks and is_for_attention(name))
        )
        modes = tuple(part.training for part in self.layers)  # all together, as one may read what another has left
        way = modes, given, self.outermost.config._attn_implementation
        if way in _proven.setdefault(layer, {}):
            return _proven[layer][way]
        indexer.adapt(layer)
        findings = probe.check(layer, forward, call, tokens, self.group.size(), self._shared)
        for part in layer.modules():
            if part is not layer and _has_scripts_hooks(part):
                context.warn(f"under --cp, a hook on {type(part).__name__} sees only its own rank's tokens.")
        return _proven[layer].setdefault(way, findings)
