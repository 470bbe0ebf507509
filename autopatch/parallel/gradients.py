"""Gives its whole gradient to every tensor that the code on shards reads, however that gradient is used.

The tensors are found in the autograd graph, so it does not matter how the code came by them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopatch.parallel.split import Collective

# Marks on nodes of the graph.
_INSIDE, _AVERAGES_LEAVES = "autopatch.inside", "autopatch.averages_leaves"


def next_node() -> int:
    """Autograd numbers its nodes as it makes them."""
    return int(torch._C._autograd._get_sequence_nr())


def entering(tensor: Tensor) -> Tensor:
    """Marks a tensor whose own backward gives what lies before it the whole gradient."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata[_INSIDE] = True
    return tensor


def _mean(gradient: Tensor, group: Any) -> Tensor:
    part = gradient / group.size()
    part = part if part.is_sparse else part.contiguous()
    dist.all_reduce(part, group=group)
    return part


class Region:
    """The part of one forward pass that ran on shards."""

    def __init__(self, group: Any, is_left: Callable[[Tensor], bool]) -> None:
        """``is_left`` is asked in backward: whether a wrapper is sure to take the mean for this leaf."""
        self._group, self._is_left = group, is_left
        self._spans: list[range] = []

    def shared(self, tensor: Tensor) -> Tensor:
        """For a tensor that every rank reads whole, many times: its mean is then taken once."""
        mean = partial(_mean, group=self._group)
        return entering(Collective.apply(lambda x: (x.clone(),), lambda x: (mean(x),), tensor)[0])

    @contextmanager
    def part(self, shards: Sequence[Tensor] = ()) -> Iterator[Callable[[Tensor], Tensor]]:
        """Gives a function that each result must pass through. The gradients of ``shards`` stay as they are."""
        start = next_node()
        try:
            yield partial(self._close, start, shards)
        finally:
            self._spans.append(range(start, next_node()))

    def _close(self, start: int, shards: Sequence[Tensor], result: Tensor) -> Tensor:
        waiting, stop = [result.grad_fn] * (result.grad_fn is not None), next_node()
        entries = [shard.grad_fn for shard in shards]
        while waiting:
            node = waiting.pop()
            if _INSIDE in node.metadata:
                continue
            node.metadata[_INSIDE] = True
            exits: dict[int, Tensor | None] = {}
            for index, (source, _) in enumerate(node.next_functions):
                if source is None or source in entries:
                    continue
                if (leaf := getattr(source, "variable", None)) is not None:
                    if not any(leaf is shard for shard in shards):
                        exits[index] = leaf
                elif start <= (number := source._sequence_nr()) < stop or any(number in span for span in self._spans):
                    waiting.append(source)
                elif _INSIDE not in source.metadata:
                    is_cast = source.name() == "ToCopyBackward0"  # autocast keeps a weight's for later calls
                    exits[index] = getattr(source.next_functions[0][0], "variable", None) if is_cast else None
            self._average(node, exits)
        return result

    def average_leaves(self, results: Iterable[Tensor], since: int) -> list[Any]:
        """The same for the leaves of the code around the region, from node ``since`` on. Gives that code's nodes."""
        waiting = [result.grad_fn for result in results if result.grad_fn is not None]
        seen, around = set(waiting), []
        while waiting:
            node = waiting.pop()
            leaves: dict[int, Tensor | None] = {}
            for index, (source, _) in enumerate(node.next_functions):
                if (leaf := getattr(source, "variable", None)) is not None:
                    if type(leaf) in (Tensor, nn.Parameter):
                        leaves[index] = leaf
                elif source is not None and source not in seen and source._sequence_nr() >= since:
                    seen.add(source)
                    waiting.append(source)
            if _INSIDE not in node.metadata and _AVERAGES_LEAVES not in node.metadata:
                node.metadata[_AVERAGES_LEAVES] = True
                self._average(node, leaves)
                around.append(node)
        return around

    def _average(self, node: Any, exits: dict[int, Tensor | None]) -> None:
        def hook(gradients: tuple[Tensor | None, ...], _upstream: Any) -> tuple[Tensor | None, ...]:
            return tuple(self._whole(x, exits[index]) if index in exits else x for index, x in enumerate(gradients))

        if exits:
            node.register_hook(hook)

    def _whole(self, gradient: Tensor | None, leaf: Tensor | None) -> Tensor | None:
        if gradient is None or (leaf is not None and self._is_left(leaf)):
            return gradient
        return _mean(gradient, self._group)

    @contextmanager
    def with_stand_ins(self, places: Sequence[tuple[nn.Module, str]], shard: Tensor) -> Iterator[Tensor]:
        """For code that uses other parameters on each rank, as a loop over experts does.

        Their gradients all arrive at one node, which every rank runs, as the shard that is given back comes from it.
        """
        weights = [module._parameters[name] for module, name in places]
        shard, *stand_ins = _StandIns.apply(self, shard, *weights)
        shard.grad_fn.metadata[_INSIDE] = True
        for (module, name), stand_in in zip(places, stand_ins, strict=True):
            module._parameters[name] = stand_in
        try:
            yield shard
        finally:
            for (module, name), weight in zip(places, weights, strict=True):
                module._parameters[name] = weight


class _StandIns(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, region: Region, shard: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.region, ctx.weights = region, weights
        return shard.detach(), *(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, of_shard: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        region, weights = ctx.region, ctx.weights
        missing = [index for index, gradient in enumerate(gradients) if gradient is None]
        users = torch.ones(len(weights), dtype=torch.int32, device=weights[0].device)
        if missing:
            users[missing] = 0
        dist.all_reduce(users, group=region._group)
        counts, filled = users.tolist() if missing else [], list(gradients)
        for index in missing:
            filled[index] = torch.zeros_like(weights[index]) if counts[index] else None
        return None, of_shard, *map(region._whole, filled, weights)
