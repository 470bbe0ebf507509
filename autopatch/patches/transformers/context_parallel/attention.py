"""Runs attention inside a layer that holds one shard of the sequence, by Ulysses or by a ring (``by_ring``).

In Ulysses, an all-to-all gives each rank the whole sequence for some of the heads. The model's own attention function
runs on those, and a second all-to-all gives each rank all heads for its shard again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels import devices
from autopatch.kernels.memo import TensorMemo
from autopatch.kernels.stock import Stock
from autopatch.parallel.gradients import Region
from autopatch.parallel.split import Split
from autopatch.parallel.ulysses import Exchange, Heads
from autopatch.patches import compiling, context, cp_group
from autopatch.patches.transformers.context_parallel import by_ring, scope
from autopatch.patches.transformers.context_parallel.positions import CallSites, ShiftArange
from autopatch.patches.transformers.context_parallel.tokens import map_tensors, tensors_in
from autopatch.patches.transformers.versions import interface

_RULE = "context-parallel-transformers.attention"
FLAT = -1  # in place of a sequence dimension, for a tensor of shape [batch * seq, n]
_were_split: WeakSet[nn.Module] = WeakSet()
_memos: WeakKeyDictionary[Region, TensorMemo] = WeakKeyDictionary()  # what each forward pass knows of its masks


class SplitPlan(NamedTuple):
    """How to run a layer on a shard, as its dry run has shown."""

    arange_sites: CallSites  # the lines of code that number the tokens with arange
    with_whole_keys: frozenset[int]  # the ids of its attention modules with unsharded keys, as in cross-attention
    output_dims: tuple[int | None, ...]  # the sequence dimension of each tensor that it returns
    attention_calls: int
    branches: bool  # whether the ranks may run different code, as in a loop over the experts that have tokens


class LayerScope(scope.Scope):
    """A scope inside a layer, which takes over the layer's calls of its attention function."""

    def attend(self, function: Function, module: nn.Module, *tensors: Any, **keywords: Any) -> Any:
        """Stands in for ``function(module, query, key, value, mask)``, and returns the output and no weights.

        The query, key and value are [batch, heads, seq, head_dim]. The output is [batch, seq, heads, head_dim].
        """
        raise NotImplementedError


@dataclass
class ShardScope(LayerScope):
    """The scope of a layer that runs on this rank's shard of the sequence."""

    layer: nn.Module
    region: Region
    split: Split
    batch: int
    plan: SplitPlan
    wholes: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # id(shard) -> (shard, whole tensor)
    attention_calls: int = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        sites = self.plan.arange_sites
        with super().entered(), ShiftArange(sites, self.split.own) if sites else nullcontext():
            yield

    @contextmanager
    def running(self, first: Any, shards: Sequence[Tensor] = ()) -> Iterator[tuple[Any, Callable[[Tensor], Tensor]]]:
        """Enters the scope, and tracks the autograd graph that the block builds, to average its weights' gradients.

        Yields the value to use as the layer's first argument, and a function that each output must pass through.
        """
        with self.entered(), self.region.part(shards) as close, ExitStack() as stack:
            # Each rank may use other experts, yet all must all-reduce the same gradients in the same order.
            if (
                self.plan.branches
                and torch.is_grad_enabled()
                and isinstance(first, Tensor)
                and (weights := self._trained_weights())
            ):
                first = stack.enter_context(self.region.with_parameter_aliases(weights, first))
            yield first, close

    def _trained_weights(self) -> list[tuple[nn.Module, str]]:
        return [
            (module, name)
            for module in self.layer.modules()
            for name, weight in module._parameters.items()
            if weight is not None
            and type(weight) in (Tensor, nn.Parameter)
            and weight.requires_grad
            and not hasattr(weight, "ds_id")
        ]

    def recompute(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Recomputes a checkpoint inside the layer. A reentrant one builds its graph only now, from detached shards."""
        with self.running(args[0] if args else None, list(tensors_in(args))) as (first, close):
            return map_tensors(close, function(*(first, *args[1:])[: len(args)], **kwargs))

    def whole_of(self, tensor: Tensor) -> Tensor:
        """Returns the whole of a sharded argument of attention, such as ``position_ids``. Others pass through."""
        if id(tensor) in self.wholes:
            return self.wholes[id(tensor)][1]
        is_shard = tensor.shape[:2] in ((self.batch, len(self.split.own)), (1, len(self.split.own)))
        return self.split.gather(tensor, 1) if is_shard and not tensor.is_floating_point() else tensor

    def attend(self, function: Function, module: nn.Module, *tensors: Any, **keywords: Any) -> Any:
        _were_split.add(module)
        self.attention_calls += 1
        keywords = {name: self.whole_of(item) if isinstance(item, Tensor) else item for name, item in keywords.items()}
        ranks = len(self.split.sizes)
        size = cp_group.ring_size(ranks, tensors[0].size(1))
        output = None if size == 1 else self._by_ring(function, module, size, *tensors, **keywords)
        cp_group.count_attention(_RULE, type(module).__name__, ranks, size, output if isinstance(output, Stock) else "")
        if not isinstance(output, Tensor):
            output = self._by_ulysses(function, module, *tensors, **keywords)
        return output.contiguous(), None

    def _by_ring(self, function: Function, module: nn.Module, size: int, /, *tensors: Any, **keywords: Any) -> Any:
        if id(module) in self.plan.with_whole_keys:
            return Stock("its keys are those of another sequence")
        memo = _memos.setdefault(self.region, TensorMemo())
        return by_ring.attend(function, module, self.split, size, memo, *tensors, **keywords)

    def _by_ulysses(self, function: Function, module: nn.Module, /, *tensors: Any, **keywords: Any) -> Tensor:
        query, key, value, mask = tensors
        exchange = Exchange(self.split, query.size(1), key.size(1))
        # Under autocast they may still be float32, though attention would cast them. Cast first, to send less.
        sent = (part.permute(2, 0, 1, 3) for part in devices.autocast_inputs(query, key, value))
        all_to_all = exchange.queries_to_heads if id(module) in self.plan.with_whole_keys else exchange.to_heads
        received = [part.permute(1, 2, 0, 3) for part in all_to_all(*sent)]
        output = on_some_heads(function, module, exchange.heads, query.size(1), *received, mask, **keywords)
        is_saved = by_ring.saves_its_output(function, self.split, *tensors, **keywords)
        return exchange.to_tokens(output.transpose(0, 1), is_saved=is_saved).transpose(0, 1)


def on_some_heads(
    function: Function, module: nn.Module, heads: Heads, num_heads: int, /, *tensors: Any, **keywords: Any
) -> Tensor:
    """Calls an attention function on a query, key and value that hold only ``heads``, and returns its output.

    The mask, the keyword arguments and the module's own tensors are cut to match, where they have ``num_heads`` heads.
    """

    def cut(item: Any) -> Any:
        if not isinstance(item, Tensor) or num_heads == 1:
            return item
        if item.shape == (num_heads,) and item.is_floating_point():
            return heads.of_queries(item, 0)
        return heads.of_queries(item, 1) if item.dim() == 4 and item.size(1) == num_heads else item

    query, key, value, mask = tensors
    view = object.__new__(type(module))  # a shallow copy: hooks and recomputation need the module unchanged
    vars(view).update(vars(module), num_key_value_groups=query.size(1) // key.size(1))
    vars(view).update({name: cut(item) for name, item in {**module._buffers, **module._parameters}.items()})
    output: Tensor = function(
        view, query, key, value, cut(mask), **{name: cut(item) for name, item in keywords.items()}
    )[0]
    return output


def across_ranks(original: Function) -> Function:
    """Wraps ``AttentionInterface.get_interface``, so that a layer on a shard attends over the whole sequence."""

    @wraps(original)
    def get_interface(*args: Any, **kwargs: Any) -> Any:
        if scope.is_traced():  # look it up outside too, or it would come without the fused kernel
            return compiling.outside_graphs(partial(_look_up_and_call, partial(original, *args, **kwargs)))
        return _route(original(*args, **kwargs))

    return get_interface


def in_registry(getitem: Function) -> Function:
    return interface.in_registry(getitem, _RULE, _route)


def in_every_model(post_init: Function) -> Function:
    routing = interface.in_every_model(lambda _model: None, _RULE, _route)

    @wraps(post_init)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = post_init(self, *args, **kwargs)
        routing(self)  # last, so that the all-to-all goes around the fused attention kernel
        return result

    return wrapper


def _route(function: Function, _is_eager: bool = False) -> Function:
    """Returns what to call in place of an attention function, in the current scope."""
    if scope.is_traced():  # one graph ends before attention, and the next begins after it
        return compiling.outside_graphs(partial(_look_up_and_call, partial(_same, function)))
    active = scope.current()
    if isinstance(active, LayerScope):  # the compiler may have skipped the caller, and still be waiting for a frame
        return compiling.outside_graphs(partial(_in_layer, active, function))
    is_backward = not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
    return partial(_recomputed, function) if is_backward and active is None else function


def _same(function: Function) -> Function:
    return function


def _look_up_and_call(look_up: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _route(look_up())(*args, **kwargs)


def _in_layer(active: LayerScope, function: Function, /, module: nn.Module, *tensors: Any, **keywords: Any) -> Any:
    tensors += tuple(keywords.pop(name, None) for name in ("query", "key", "value", "attention_mask")[len(tensors) :])
    tensors = tuple(map(compiling.revealed, tensors))
    with scope.Scope().entered():  # an attention function that calls another has whole sequences already
        return active.attend(function, module, *tensors, **keywords)


def _recomputed(function: Function, /, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls attention during backward and outside any scope. Raises if the module has ever run on a shard."""
    if module in _were_split:
        raise context.refusal(
            _RULE,
            f"{type(module).__name__} is being recomputed by other means than torch.utils.checkpoint.checkpoint, "
            "and would attend within its own shard. Use that function, or gradient_checkpointing_enable().",
        )
    return function(module, *args, **kwargs)
