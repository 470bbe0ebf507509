"""Proves, before a layer is first split, that it treats each token alone except through the attention interface.

The layer runs on a few tokens, with attention left out. No rank needs another for that, and all get the
same verdict.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from autopatch.engine import outcomes
from autopatch.parallel.ulysses import Heads
from autopatch.patches.arguments import Function
from autopatch.patches.transformers.context_parallel import attention
from autopatch.patches.transformers.context_parallel.attention import Findings
from autopatch.patches.transformers.context_parallel.positions import Following, Place, Places, Shifting
from autopatch.patches.transformers.context_parallel.tokens import (
    Arguments,
    Tokens,
    is_for_attention,
    mapped,
    tensors_in,
)
from autopatch.patches.transformers.versions import recorders

SHORTEST = 4
SPLIT_ALREADY = "its weights are split already, by tensor or expert parallelism"
_LONGEST = 37
_STRIDE = 30011  # takes those positions past a million
_MIXES = "it mixes tokens outside the attention interface"
_COUNTS = "it works out positions in a way that a shard cannot follow"

# For each run, its copy of each dict that layers share, by the id of the original.
Shared = dict[tuple[str, int], Any]


class Unsplittable(Exception):
    pass


@dataclass
class InProbe(attention.InLayer):
    tokens: Tokens
    masks: list[Tensor]
    ranks: int  # or 0, to take attention's heads on trust
    counts: dict[Place, int] = field(default_factory=dict)  # the length of each that went into its results
    results: list[Tensor] = field(default_factory=list)
    keys: list[tuple[nn.Module, Tensor, Tensor]] = field(default_factory=list)

    def must_be_per_token(self, *tensors: Tensor) -> None:
        self.results += tensors

    def attend(self, function: Function, module: nn.Module, *tensors: Any, **keywords: Any) -> Any:
        query, key, value, mask = tensors
        if any(part.dim() != 4 for part in tensors[:3]) or (len(query), query.size(2)) != self.tokens:
            raise Unsplittable("it regroups its tokens for attention")
        for item in (mask, *(item for item in keywords.values() if isinstance(item, Tensor) and item.dim() > 2)):
            is_own = isinstance(item, Tensor) and not any(item is given for given in self.masks)
            if is_own and (item is mask or item.is_floating_point()):
                raise Unsplittable("it builds a mask or a bias of its own for attention")
        self.must_be_per_token(query.transpose(1, 2))
        self.keys.append((module, key.transpose(1, 2), value.transpose(1, 2)))
        if self.ranks and not getattr(function, "__module__", "").startswith("transformers.integrations."):
            _check_heads(function, module, self.ranks, *tensors, **keywords)
        widths = torch.arange(value.size(3), device=query.device) % query.size(3)
        return query.transpose(1, 2).index_select(3, widths).to(value.dtype), None


def _check_heads(function: Function, module: nn.Module, ranks: int, /, *tensors: Tensor, **keywords: Any) -> None:
    query, key, value, mask = tensors
    if mask is not None:  # one that hides nothing, as some functions need one
        shape = (1, 1, query.size(2), key.size(2))
        mask = torch.full(shape, not mask.is_floating_point(), dtype=mask.dtype, device=mask.device)
    parts = []
    for heads in Heads.of_each_rank(query.size(1), key.size(1), ranks):
        inputs = heads.of_queries(query, 1), heads.of_keys(key, 1), heads.of_keys(value, 1), mask
        output = attention.on_some_heads(function, module, heads, query.size(1), *inputs, **keywords)
        parts.append(output[:, :, : len(heads.kept)])
    if not _agree(torch.cat(parts, 2), function(module, query, key, value, mask, **keywords)[0], 1):
        raise Unsplittable("its attention mixes heads")


def check(layer: nn.Module, forward: Function, call: Arguments, tokens: Tokens, ranks: int, shared: Shared) -> Findings:
    """Raises ``Unsplittable``."""
    if _has_split_weights(layer):
        raise Unsplittable(SPLIT_ALREADY)
    try:
        return _check(layer, forward, call, tokens, ranks, shared)
    except Unsplittable:
        raise
    except Exception as error:
        failure = error
    try:  # the whole mask does not fit a few tokens, which may hide the real cause
        _check(layer, forward, call.edited(lambda name, x: None if is_for_attention(name) else x), tokens, ranks, {})
    except Unsplittable:
        raise
    except Exception:
        cause = f"{type(failure).__name__}: {str(failure).partition(chr(10))[0]}"
        raise Unsplittable(f"it cannot run on a part of the sequence ({cause})") from failure
    raise Unsplittable("it reads the attention mask outside the attention interface") from failure


def _has_split_weights(module: nn.Module) -> bool:
    """FSDP has made the layer's weights whole by now, but not those of a part that it shards separately."""
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor

    if any(isinstance(weight, DTensor) for weight in module.parameters(recurse=False)):
        return True
    return any(_has_split_weights(child) for child in module.children() if not isinstance(child, FSDPModule))


def _check(
    layer: nn.Module, forward: Function, call: Arguments, tokens: Tokens, ranks: int, shared: Shared
) -> Findings:
    length = min(tokens.length, _LONGEST)
    cut = length // 3
    dim = tokens.dim_of(call.first)
    assert dim is not None
    shape = (*call.first.shape[:dim], length, *call.first.shape[dim + 1 :])
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    noise = noise.to(call.first.device, call.first.dtype)
    poisoned = noise.clone()
    poisoned.narrow(dim, cut, 1).fill_(torch.nan)
    masks = [item for name, value in call.values.items() if is_for_attention(name) for item in tensors_in(value)]

    def run(name: str, hidden: Tensor, start: int, shifted: Places = frozenset(), ranks: int = 0) -> InProbe:
        window = range(start, length)
        place = InProbe(tokens._replace(length=len(window)), masks, ranks)
        arguments = _windowed(call, tokens, window, hidden.narrow(dim, start, len(window)).clone())
        arguments = arguments.edited(lambda key, value: _copy_for(name, value, call.values[key], shared))
        given = [part for part in tensors_in(arguments.values) if place.tokens.dim_of(part) is not None]
        with place.entered(), Shifting(shifted, window, _STRIDE) as shifting, Following(given) as following:
            place.must_be_per_token(*tensors_in(arguments.given_to(forward)))
        if following.took_the_largest or shifting.shifted != shifted:
            raise Unsplittable(_COUNTS)
        values = [part for part in tensors_in((place.results, place.keys)) if part.is_floating_point()]
        place.counts = {line: following.lengths[line] for line in following.counts_in(values)}
        return place

    with _leaving_no_trace(layer, noise.device), outcomes.trial():
        with _evaluating(layer):
            full, tail = run("full", noise, 0, ranks=ranks), run("tail", noise, cut)
            counts = frozenset(line for line, count in full.counts.items() if tail.counts.get(line) != count)
            if counts:
                full, tail = run("full", noise, 0, counts), run("tail", noise, cut, counts)
        tainted = run("poisoned", poisoned, 0, counts)
    _compare(full, tail, tainted, cut)
    pairs = zip(full.keys, tail.keys, strict=True)
    return Findings(counts, frozenset(id(one[0]) for one, other in pairs if one[1].shape == other[1].shape))


def _windowed(call: Arguments, tokens: Tokens, window: range, hidden: Tensor) -> Arguments:
    def cut(tensor: Tensor) -> Tensor:
        if tensor is call.first:
            return hidden
        dim = tokens.dim_of(tensor)
        return tensor if dim is None else tensor.narrow(dim, window.start, len(window)).clone()

    return call.edited(lambda name, value: value if is_for_attention(name) else mapped(cut, value))


def _copy_for(run: str, value: Any, given: Any, shared: Shared) -> Any:
    """A layer may leave its keys in a dict, for later ones."""
    if value is given and isinstance(value, MutableMapping):
        return shared.setdefault((run, id(given)), copy(value))
    return value


def _compare(full: InProbe, tail: InProbe, tainted: InProbe, cut: int) -> None:
    if not len(full.keys) == len(tail.keys) == len(tainted.keys) or len(full.results) != len(tail.results):
        raise Unsplittable("what it does depends on the length of its input")
    triples = list(zip(full.results, tail.results, tainted.results, strict=False))
    for (_, *ones), (_, *others), (_, *thirds) in zip(full.keys, tail.keys, tainted.keys, strict=True):
        lengths = ones[0].size(1), others[0].size(1)
        if lengths[0] != lengths[1] and lengths != (full.tokens.length, tail.tokens.length):
            raise Unsplittable("its attention has more or fewer keys than tokens")
        triples += zip(ones, others, thirds, strict=True)

    differs = False
    for one, other, poisoned in triples:
        if full.tokens.is_flat(one):
            one, other, poisoned = (part.unflatten(0, (full.tokens.batch, -1)) for part in (one, other, poisoned))
        dim = None if one.shape == other.shape else full.tokens.dim_of(one)
        # Zero times NaN is NaN, so this finds even a convolution that starts out with no weight.
        spread = poisoned.isnan() & ~one.isnan()
        if dim is not None:
            spread.narrow(dim, cut, 1).fill_(False)
            one = one.narrow(dim, cut, tail.tokens.length)
        if spread.any():
            raise Unsplittable(_MIXES)
        differs = differs or one.shape != other.shape or not _agree(one, other, dim)
    if differs:
        raise Unsplittable("its result for a token depends on which other tokens it is given")


def _agree(one: Tensor, other: Tensor, dim: int | None) -> bool:
    """For the median token: rounding may send a few to other experts."""
    if not one.numel():
        return True
    is_half = torch.is_autocast_enabled(one.device.type) or (one.is_floating_point() and one.element_size() < 4)
    one, other = (part.float().nan_to_num(0, 0, 0).reshape(*part.shape[: (dim or 0) + 1], -1) for part in (one, other))
    errors = (one - other).norm(dim=-1) / one.norm(dim=-1).clamp(min=1e-20)
    return bool(errors.median() <= (3e-2 if is_half else 3e-3))  # float32 products may run in TF32


@contextmanager
def _evaluating(layer: nn.Module) -> Iterator[None]:
    training = [module for module in layer.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def _leaving_no_trace(layer: nn.Module, device: torch.device) -> Iterator[None]:
    had_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # a weight that was cast without a gradient would be used again
    generators = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with _disable_current_modes(), torch.no_grad(), generators, recorders.paused(layer):
        buffers = [(buffer, buffer.clone()) for buffer in layer.buffers()]
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(had_cache)
            changed = [buffer.copy_(before) for buffer, before in buffers if not _same(buffer, before)]
    if changed:
        raise Unsplittable("it keeps statistics of its tokens in a buffer")


def _same(one: Tensor, other: Tensor) -> bool:
    return bool(((one == other) | (one.isnan() & other.isnan())).all())
