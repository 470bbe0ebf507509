"""Averages gradients over the context-parallel group wherever they leave the code that ran on sequence shards.

All N ranks of the group gather the same loss and run backward on it, and the backward of a gather sums over ranks. So
each rank's gradient for a weight is N times the part from its own tokens, and the mean over the group is the true
gradient. That is the mean that DDP and FSDP take anyway. With N = 2 and ``loss = gather(w * shard).sum()``:

    rank 0: shard = [3], gradient of w = 2 * 3 = 6
    rank 1: shard = [5], gradient of w = 2 * 5 = 10
    mean = 8, as without the split

A ``Region`` finds the edges of the autograd graph that leave the sharded code, and all-reduces the gradient on each,
unless a data-parallel wrapper will. It reads the graph and not the model's parameters, so it does not matter how the
code came by a tensor.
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

# Keys in the metadata of autograd nodes, which keep a gradient from being averaged twice.
_INSIDE, _AVERAGES_LEAVES = "autopatch.inside", "autopatch.averages_leaves"
_Node = Any  # an autograd node: torch declares ``Node.metadata`` as a method, but it is a dict


def next_node() -> int:
    """Returns the sequence number that autograd will give to the next node that it creates."""
    return int(torch._C._autograd._get_sequence_nr())


def mark_averaged(tensor: Tensor) -> Tensor:
    """Marks and returns a tensor whose own backward already averages over the group, so that no region does."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata[_INSIDE] = True  # type: ignore[index]
    return tensor


def _mean(gradient: Tensor, group: dist.ProcessGroup) -> Tensor:
    part: Tensor = gradient / group.size()
    part = part if part.is_sparse else part.contiguous()
    dist.all_reduce(part, group=group)
    return part


def replicated(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Returns an alias of a tensor that all ranks have, for shards to read. Its gradient is averaged over the group."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    return mark_averaged(Collective.apply(lambda x: (x.detach(),), lambda x: (_mean(x, group),), tensor)[0])


class Region:
    """The part of one forward pass that ran on sequence shards. Gradients are averaged as they leave it."""

    def __init__(self, group: dist.ProcessGroup, is_averaged_elsewhere: Callable[[Tensor], bool]) -> None:
        """Creates an empty region.

        ``is_averaged_elsewhere(leaf)`` is called in backward. It says whether something else, such as DDP or FSDP, is
        sure to average that leaf's gradient over the group.
        """
        self._group, self._is_averaged_elsewhere = group, is_averaged_elsewhere
        self._spans: list[range] = []

    def shared(self, tensor: Tensor) -> Tensor:
        """Returns a copy of a replicated tensor whose gradient is averaged once, however often shards read it."""
        mean = partial(_mean, group=self._group)
        return mark_averaged(Collective.apply(lambda x: (x.clone(),), lambda x: (mean(x),), tensor)[0])

    @contextmanager
    def part(self, shards: Sequence[Tensor] = ()) -> Iterator[Callable[[Tensor], Tensor]]:
        """Adds the code in the ``with`` block to the region, and yields a function to call on each of its results.

        ``shards`` are the inputs that are sharded already, whose gradients must not be averaged.
        """
        start = next_node()
        try:
            yield partial(self._hook_exits, start, shards)
        finally:
            self._spans.append(range(start, next_node()))

    def _hook_exits(self, start: int, shards: Sequence[Tensor], result: Tensor) -> Tensor:
        """Walks the graph back from ``result``, and hooks each edge that leaves the region. Returns ``result``."""
        pending: list[_Node] = [result.grad_fn] * (result.grad_fn is not None)
        stop = next_node()
        entries = [shard.grad_fn for shard in shards]
        while pending:
            node = pending.pop()
            if _INSIDE in node.metadata:
                continue
            node.metadata[_INSIDE] = True
            exits: dict[int, Tensor | None] = {}  # by edge: the leaf that it leads to, if any
            for index, (source, _) in enumerate(node.next_functions):
                if source is None or source in entries:
                    continue
                if (leaf := getattr(source, "variable", None)) is not None:
                    if not any(leaf is shard for shard in shards):
                        exits[index] = leaf
                elif start <= (number := source._sequence_nr()) < stop or any(number in span for span in self._spans):
                    pending.append(source)
                elif _INSIDE not in source.metadata:
                    is_cast = source.name() == "ToCopyBackward0"  # autocast reuses a weight's cast across calls
                    exits[index] = getattr(source.next_functions[0][0], "variable", None) if is_cast else None
            self._average(node, exits)
        return result

    def average_leaves(self, results: Iterable[Tensor], since: int) -> list[_Node]:
        """Averages the gradients of leaves that the code outside the region reads, and returns its nodes.

        It walks back from ``results``, as far as the node with the sequence number ``since``.
        """
        pending: list[_Node] = [result.grad_fn for result in results if result.grad_fn is not None]
        seen, outside = set(pending), []
        while pending:
            node = pending.pop()
            leaves: dict[int, Tensor | None] = {}
            for index, (source, _) in enumerate(node.next_functions):
                if (leaf := getattr(source, "variable", None)) is not None:
                    if type(leaf) in (Tensor, nn.Parameter):
                        leaves[index] = leaf
                elif source is not None and source not in seen and source._sequence_nr() >= since:
                    seen.add(source)
                    pending.append(source)
            if _INSIDE not in node.metadata and _AVERAGES_LEAVES not in node.metadata:
                node.metadata[_AVERAGES_LEAVES] = True
                self._average(node, leaves)
                outside.append(node)
        return outside

    def _average(self, node: _Node, exits: dict[int, Tensor | None]) -> None:
        def hook(gradients: tuple[Tensor | None, ...], _grad_outputs: object) -> tuple[Tensor | None, ...]:
            return tuple(self._averaged(x, exits[index]) if index in exits else x for index, x in enumerate(gradients))

        if exits:
            node.register_hook(hook)

    def _averaged(self, gradient: Tensor | None, leaf: Tensor | None) -> Tensor | None:
        if gradient is None or (leaf is not None and self._is_averaged_elsewhere(leaf)):
            return gradient
        return _mean(gradient, self._group)

    @contextmanager
    def with_parameter_aliases(self, places: Sequence[tuple[nn.Module, str]], shard: Tensor) -> Iterator[Tensor]:
        """Swaps the parameters at ``places`` for aliases, and yields an alias of ``shard`` to use with them.

        It is for code that uses different parameters on each rank, as a loop over experts does, where all-reduces would
        not match up. All the aliases come from one autograd node, which averages their gradients. Every rank runs that
        node, because every rank uses its shard.
        """
        weights = [module._parameters[name] for module, name in places]
        shard, *stand_ins = _StandIns.apply(self, shard, *weights)  # type: ignore[no-untyped-call]
        shard.grad_fn.metadata[_INSIDE] = True  # type: ignore[index, union-attr]
        for (module, name), stand_in in zip(places, stand_ins, strict=True):
            module._parameters[name] = stand_in
        try:
            yield shard
        finally:
            for (module, name), weight in zip(places, weights, strict=True):
                module._parameters[name] = weight


class _StandIns(torch.autograd.Function):
    """An identity whose backward averages the weights' gradients, with zeros where only other ranks have one."""

    @staticmethod
    def forward(ctx: Any, region: Region, shard: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.region, ctx.weights = region, weights
        return shard.detach(), *(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, grad_shard: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        region, weights = ctx.region, ctx.weights
        missing = [index for index, gradient in enumerate(gradients) if gradient is None]
        users = torch.ones(len(weights), dtype=torch.int32, device=weights[0].device)
        if missing:
            users[missing] = 0
        dist.all_reduce(users, group=region._group)
        counts, filled = users.tolist() if missing else [], list(gradients)
        for index in missing:
            filled[index] = torch.zeros_like(weights[index]) if counts[index] else None
        return None, grad_shard, *map(region._averaged, filled, weights)
