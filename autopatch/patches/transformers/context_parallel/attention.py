"""Attention inside a split layer: all tokens for some heads, through the function that the model would have called."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels import devices
from autopatch.parallel.gradients import Region
from autopatch.parallel.split import Split
from autopatch.parallel.ulysses import Exchange, Heads
from autopatch.patches import context
from autopatch.patches.transformers.context_parallel import scope
from autopatch.patches.transformers.context_parallel.positions import Places, Shifting
from autopatch.patches.transformers.context_parallel.tokens import mapped, tensors_in
from autopatch.patches.transformers.versions import interface

_RULE = "context-parallel-transformers.attention"
FLAT = -1  # in place of a dimension: a row for each token of the batch
_were_split: WeakSet[nn.Module] = WeakSet()


class Findings(NamedTuple):
    """What the probe has learnt of a layer."""

    counts: Places  # where it counts its tokens
    with_whole_keys: frozenset[int]  # the ids of its attention modules whose keys are not cut, as in cross-attention
    dims: tuple[int | None, ...]  # of the tokens, in each tensor that it returns
    attentions: int
    branches: bool  # whether the ranks may run different code, as in a loop over the experts that have tokens


class InLayer(scope.Scope):
    def attend(self, function: Function, module: nn.Module, *tensors: Any, **keywords: Any) -> Any:
        """``tensors`` are the query, key and value, each [batch, heads, tokens, width], and the mask."""
        raise NotImplementedError


@dataclass
class InShard(InLayer):
    layer: nn.Module
    region: Region
    split: Split
    batch: int
    findings: Findings
    wholes: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # a shard and its whole, by the shard's id

    @contextmanager
    def entered(self) -> Iterator[None]:
        counts = self.findings.counts
        with super().entered(), Shifting(counts, self.split.own) if counts else nullcontext():
            yield

    @contextmanager
    def running(self, first: Any, shards: Sequence[Tensor] = ()) -> Iterator[tuple[Any, Callable[[Tensor], Tensor]]]:
        """Gives what to use for the first argument, and what each result must pass through."""
        with self.entered(), self.region.part(shards) as close, ExitStack() as stack:
            if (
                self.findings.branches
                and torch.is_grad_enabled()
                and isinstance(first, Tensor)
                and (places := self._trained_weights())
            ):
                first = stack.enter_context(self.region.with_stand_ins(places, first))
            yield first, close

    def _trained_weights(self) -> list[tuple[nn.Module, str]]:
        return [
            (module, name)
            for module in self.layer.modules()
            for name, weight in module._parameters.items()
            if type(weight) in (Tensor, nn.Parameter) and weight.requires_grad and not hasattr(weight, "ds_id")
        ]

    def recompute(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A reentrant checkpoint inside the layer makes its graph only now, from leaves that stand for shards."""
        with self.running(args[0] if args else None, list(tensors_in(args))) as (first, close):
            return mapped(close, function(*(first, *args[1:])[: len(args)], **kwargs))

    def whole_of(self, tensor: Tensor) -> Tensor:
        """For what attention needs of every token beside its keys, such as positions."""
        if id(tensor) in self.wholes:
            return self.wholes[id(tensor)][1]
        is_shard = tensor.shape[:2] in ((self.batch, len(self.split.own)), (1, len(self.split.own)))
        return self.split.gather(tensor, 1) if is_shard and not tensor.is_floating_point() else tensor

    def attend(self, function: Function, module: nn.Module, *tensors: Any, **keywords: Any) -> Any:
        _were_split.add(module)
        query, key, value, mask = tensors
        exchange = Exchange(self.split, query.size(1), key.size(1))
        # Under autocast they may still be float32, though no product takes them so.
        sent = (part.permute(2, 0, 1, 3) for part in devices.autocast_inputs(query, key, value))
        trade = exchange.queries_to_heads if id(module) in self.findings.with_whole_keys else exchange.to_heads
        received = [part.permute(1, 2, 0, 3) for part in trade(*sent)]
        keywords = {name: self.whole_of(item) if isinstance(item, Tensor) else item for name, item in keywords.items()}
        output = on_some_heads(function, module, exchange.heads, query.size(1), *received, mask, **keywords)
        return exchange.to_tokens(output.transpose(0, 1)).transpose(0, 1).contiguous(), None


def on_some_heads(
    function: Function, module: nn.Module, heads: Heads, count: int, /, *tensors: Any, **keywords: Any
) -> Tensor:
    """The query, key and value hold only ``heads``. Whatever else has ``count`` of them is cut to match."""

    def cut(item: Any) -> Any:
        if not isinstance(item, Tensor) or count == 1:
            return item
        if item.shape == (count,) and item.is_floating_point():
            return heads.of_queries(item, 0)
        return heads.of_queries(item, 1) if item.dim() == 4 and item.size(1) == count else item

    query, key, value, mask = tensors
    view = object.__new__(type(module))  # the module itself stays as it is, for its hooks and for recomputation
    vars(view).update(vars(module), num_key_value_groups=query.size(1) // key.size(1))
    vars(view).update({name: cut(item) for name, item in {**module._buffers, **module._parameters}.items()})
    return function(view, query, key, value, cut(mask), **{name: cut(item) for name, item in keywords.items()})[0]


def across_ranks(original: Function) -> Function:
    @wraps(original)
    def get_interface(*args: Any, **kwargs: Any) -> Any:
        return _route(original(*args, **kwargs))

    return get_interface


def in_registry(getitem: Function) -> Function:
    return interface.in_registry(getitem, _RULE, _route)


def in_every_model(post_init: Function) -> Function:
    routing = interface.in_every_model(lambda _model: None, _RULE, _route)

    @wraps(post_init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = post_init(self, *args, **kwargs)
        routing(self)  # last, so that it is around the kernel rule's
        return result

    return wrapper


def _route(function: Function, _is_eager: bool = False) -> Function:
    place = scope.current()
    if isinstance(place, InLayer):
        return partial(_in_layer, place, function)
    is_backward = not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
    return partial(_recomputed, function) if is_backward and place is None else function


def _in_layer(place: InLayer, function: Function, /, module: nn.Module, *tensors: Any, **keywords: Any) -> Any:
    tensors += tuple(keywords.pop(name, None) for name in ("query", "key", "value", "attention_mask")[len(tensors) :])
    with scope.Scope().entered():  # an attention function that calls another has whole sequences already
        return place.attend(function, module, *tensors, **keywords)


def _recomputed(function: Function, /, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if module in _were_split:
        raise context.refusal(
            _RULE,
            f"{type(module).__name__} is being recomputed by other means than torch.utils.checkpoint.checkpoint, "
            "and would attend within its own shard. Use that function, or gradient_checkpointing_enable().",
        )
    return function(module, *args, **kwargs)
