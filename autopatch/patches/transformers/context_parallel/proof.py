"""Proves, before a layer is first split, that it treats each token alone except through the attention interface.

The layer runs twice, on two small numbers of tokens and with attention left out, while a tracker follows its operators.
No rank needs another for that, and all get the same verdict.
"""

from __future__ import annotations

import gc
import random
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.parallel.dependence import Doubt, Tracker, callers, shadows, traces, tracker
from autopatch.patches.transformers.context_parallel import attention, heads, recorded
from autopatch.patches.transformers.context_parallel.attention import FLAT, Findings
from autopatch.patches.transformers.context_parallel.tokens import (
    Arguments,
    Tokens,
    is_for_attention,
    mapped,
    tensors_in,
)

SHORTEST = 4
SPLIT_ALREADY = "its weights are split already, by tensor or expert parallelism"
LIBRARIES = ("transformers", "kernels", "peft", "accelerate", "deepspeed", "bitsandbytes", "torchao")


class Unsplittable(Exception):
    """The layer cannot run whole in place of a split either."""


@dataclass
class InProof(attention.InLayer):
    tracker: Tracker
    tokens: Tokens
    masks: list[Tensor]
    ranks: int
    with_whole_keys: set[int] = field(default_factory=set)
    attended: int = 0

    def must_be_per_token(self, tensor: Tensor) -> int | None:
        """Gives the dimension of its tokens."""
        if self.tokens.is_flat(tensor):
            with self.tracker.paused():
                tensor = tensor.unflatten(0, self.tokens)
            self.tracker.require(tensor, 1)
            return FLAT
        self.tracker.require(tensor, dim := self.tokens.dim_of(tensor))
        return dim

    def attend(self, function: Function, module: nn.Module, *tensors: Any, **keywords: Any) -> Any:
        with self.tracker.paused():
            self._check(module, *tensors, **keywords)
            if not getattr(function, "__module__", "").startswith("transformers.integrations."):
                heads.check(function, module, self.ranks, *tensors, **keywords)
            query, _, value, _ = tensors
            widths = torch.arange(value.size(3), device=query.device) % query.size(3)
            return self.tracker.mark(query.transpose(1, 2).index_select(3, widths).to(value.dtype), 1), None

    def _check(self, module: nn.Module, /, *tensors: Any, **keywords: Any) -> None:
        query, key, value, mask = tensors
        if any(part.dim() != 4 for part in tensors[:3]) or Tokens(len(query), query.size(2)) != self.tokens:
            raise Doubt("it regroups its tokens for attention")
        self.tracker.require(query, 2)
        has_own_keys = key.size(2) == self.tokens.length
        if not has_own_keys and (self.tracker.has_tokens(key) or self.tracker.has_tokens(value)):
            raise Doubt("its attention has more or fewer keys than tokens")
        for part in (key, value):
            self.tracker.require(part, 2 if has_own_keys else None)
        if not has_own_keys:
            self.with_whole_keys.add(id(module))
        self.attended += 1
        for item in (mask, *keywords.values()):
            if not isinstance(item, Tensor) or any(item is given for given in self.masks):
                continue
            if item is mask or (item.is_floating_point() and (item.dim() > 2 or self.tracker.has_tokens(item))):
                raise Doubt("it builds a mask or a bias of its own for attention")
            self.must_be_per_token(item)


class Prover:
    """For the layers of one call of a model, as one may read what another has left in a dict."""

    def __init__(self, layers: Iterable[nn.Module], call: Arguments, ranks: int) -> None:
        tensors = [*tensors_in(call.values), *(weight for layer in layers for weight in layer.parameters())]
        sizes = {size for tensor in tensors for size in getattr(tensor, "ds_shape", tensor.shape) if size}
        lengths = sorted(shadows.LENGTHS, key=lambda length: any(size % length == 0 for size in sizes))
        self._tables = [shadows.Shadows(length) for length in lengths[:2]]
        self._ranks = ranks
        self._dicts: dict[tuple[int, int], Any] = {}  # for each length, its copy of each dict that layers share
        self.code: dict[CodeType, dict[str, Any]] = {}
        self.has_foreign_code = False

    def check(self, layer: nn.Module, forward: Function, call: Arguments, tokens: Tokens) -> Findings | str:
        """The findings, or why it must run whole."""
        if _has_split_weights(layer):
            raise Unsplittable(SPLIT_ALREADY)
        try:
            return self._verdict(layer, forward, call, tokens)
        except Unsplittable:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        try:  # the whole mask does not fit a few tokens, which may hide the real cause
            verdict = self._verdict(
                layer, forward, call.edited(lambda x, y: None if is_for_attention(x) else y), tokens
            )
        except Unsplittable:
            raise
        except Exception:
            return f"it cannot run on a part of the sequence ({cause})"
        return verdict if isinstance(verdict, str) else "it reads the attention mask outside the attention interface"

    def _verdict(self, layer: nn.Module, forward: Function, call: Arguments, tokens: Tokens) -> Findings | str:
        runs = []
        for table in self._tables:
            follower, attributes, draws = Tracker(table, LIBRARIES), traces.Attributes(layer), random.getstate()
            kept = table.count_with_tokens()
            try:
                with _leaving_no_trace(call.first.device):
                    outcome: Findings | str = self._run(follower, layer, forward, call, tokens)
            except Doubt as doubt:
                outcome = str(doubt)
            finally:
                has_state = attributes.take_back(follower.is_state)
                has_drawn = follower.has_foreign_code and random.getstate() != draws
                random.setstate(draws) if has_drawn else None
                self.code.update(follower.code)
                self.has_foreign_code |= follower.has_foreign_code
            follower.positions.clear()
            if follower.has_foreign_code and not self._dicts and _has_more(table, kept):
                raise Unsplittable("it keeps tensors of its tokens outside the model, which would be one shard's")
            if isinstance(outcome, str) or has_state or has_drawn:
                return outcome if isinstance(outcome, str) else tracker.STATE if has_state else tracker.ONE_FOR_ALL
            runs.append((follower, outcome))
        return _compared(*runs)

    def _run(self, follower: Tracker, layer: nn.Module, forward: Function, call: Arguments, tokens: Tokens) -> Findings:
        length, noise = follower.shadows.length, torch.Generator().manual_seed(0)

        def window(tensor: Tensor) -> Tensor:
            if (dim := tokens.dim_of(tensor)) is None:
                return tensor
            if tensor is call.first or type(tensor) is not Tensor:  # to read a layer's result would take all ranks
                shape = (*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])
                values = torch.randn(shape, generator=noise, dtype=torch.float32, device="cpu")
                return follower.mark(values.to(tensor.device, tensor.dtype), dim)
            part = tensor.index_select(dim, torch.arange(length, device=tensor.device) % tokens.length)
            follower.positions += [] if part.is_floating_point() else [part]
            return follower.mark(part, dim)

        def argument(name: str, value: Any) -> Any:
            part = value if is_for_attention(name) else mapped(window, value)
            if part is value and isinstance(value, MutableMapping) and not is_for_attention(name):
                return self._dicts.setdefault((length, id(value)), copy(value))
            return part

        masks = [item for name, value in call.values.items() if is_for_attention(name) for item in tensors_in(value)]
        place, arguments = InProof(follower, tokens._replace(length=length), masks, self._ranks), call.edited(argument)
        with place.entered(), recorded.taken_back(layer) as records, follower.following():
            output = arguments.given_to(forward)
        dims = tuple(map(place.must_be_per_token, tensors_in(output)))
        for record in tensors_in(records):
            place.must_be_per_token(record)
        return Findings(frozenset(), frozenset(place.with_whole_keys), dims, place.attended, follower.branches)


def _has_more(table: shadows.Shadows, count: int) -> bool:
    if table.count_with_tokens() > count:
        gc.collect()
    return table.count_with_tokens() > count


def _compared(short: tuple[Tracker, Findings], long: tuple[Tracker, Findings]) -> Findings | str:
    (one, findings), (other, others) = short, long
    lengths = one.counts_in_results(), other.counts_in_results()
    counts = frozenset(place for place, _ in lengths[0].items() ^ lengths[1].items())
    if not all(place in run.plain_counts for run in (one, other) for place in counts):
        return tracker.POSITIONS
    # Which lines run may differ where experts are picked.
    places = (
        one.numbers.keys() & other.numbers.keys() if findings.branches else one.numbers.keys() | other.numbers.keys()
    )
    if findings != others or any(one.numbers[place] != other.numbers[place] for place in places):
        return callers.LENGTH
    return findings._replace(counts=counts)


def _has_split_weights(module: nn.Module) -> bool:
    """FSDP has made the layer's weights whole by now, but not those of a part that it shards separately."""
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor

    if any(isinstance(weight, DTensor) for weight in module.parameters(recurse=False)):
        return True
    return any(_has_split_weights(child) for child in module.children() if not isinstance(child, FSDPModule))


@contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    had_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # a weight that was cast without a gradient would be used again
    generators = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    try:
        with _disable_current_modes(), torch.no_grad(), generators, outcomes.trial():
            torch.default_generator.manual_seed(0)  # so that all ranks pick the same experts
            yield
    finally:
        torch.set_autocast_cache_enabled(had_cache)
