"""Runs a proven module on this rank's shard: cuts its arguments along the sequence, and joins its results."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels.memo import TensorMemo
from autopatch.parallel import gradients, random
from autopatch.parallel.split import Split
from autopatch.patches import compiling, whole
from autopatch.patches.transformers.context_parallel import recorded
from autopatch.patches.transformers.context_parallel.attention import FLAT, ShardScope
from autopatch.patches.transformers.context_parallel.call import ModelCall
from autopatch.patches.transformers.context_parallel.copies import Copies
from autopatch.patches.transformers.context_parallel.proof import Proven, Unsplittable
from autopatch.patches.transformers.context_parallel.tokens import Arguments, Tokens, map_tensors, tensors_in

_CHANGED = "it gave other results than it did when it was proven"


class Shards:
    """Runs modules on shards, and prepares only once the arguments that they have in common."""

    def __init__(self, call: ModelCall) -> None:
        self._call = call
        self._shards = TensorMemo()  # shards of the tensors that all layers get, such as rotary cos and sin
        self._wholes: dict[int, tuple[Tensor, Tensor]] = {}  # id -> (unsharded argument, its copy from _shared)

    def end_of_pass(self) -> None:
        self._wholes.clear()

    def run(
        self, module: nn.Module, forward: Function, arguments: Arguments, tokens: Tokens, proven: Proven, gathers: bool
    ) -> Any:
        """Returns outputs with the shape of the whole sequence. Unless ``gathers``, they are gathered only if read."""
        split, plan = Split.even(self._call.group, tokens.length), proven.plan
        shard_scope = ShardScope(module, self._call.region, split, tokens.batch, plan)
        own = tokens._replace(length=len(split.own))

        def cut(tensor: Tensor, dim: int | None) -> Tensor:
            if dim is None:
                return self._shared(tensor)
            if tensor is arguments.first or tensor.requires_grad:
                return gradients.mark_averaged(whole.shard_of(tensor, split, dim))
            shard = self._shards.get(tensor, (split, dim), partial(whole.shard_of, tensor, split, dim))
            shard_scope.wholes[id(shard)] = shard, tensor
            return shard

        def join(tensor: Tensor, dim: int | None) -> Tensor:
            if dim == FLAT:
                return split.gather(tensor.unflatten(0, own), 1).flatten(0, 1)
            if dim is None:
                return tensor
            if tensor.shape[dim : dim + 1] != (own.length,):
                raise Unsplittable(_CHANGED)
            return split.gather(tensor, dim) if gathers else whole.joined(tensor, split, dim)

        def join_record(tensor: Tensor) -> Tensor:
            dim = FLAT if own.is_flat(tensor) else own.dim_of(tensor)
            return whole.gathered(join(tensor, dim))

        shards = Copies(arguments, tokens, cut, lambda tensor: compiling.opaque(self._shared(tensor)))
        # A graph would hide the lines of code whose positions must be shifted.
        forward = forward if plan.arange_sites else compiling.resumed(forward)
        generator = random.per_rank(split.rank, arguments.first.device) if module.training else nullcontext()
        with (
            generator,
            shard_scope.running(shards.arguments.first) as (first, close),
            recorded.passed_through(module, lambda tensor: join_record(close(tensor))),
        ):
            output = map_tensors(close, shards.arguments.with_first(first).pass_to(forward))
            stored = list(map(close, shards.stored()))
        if (len(list(tensors_in(output))), len(stored)) != (len(plan.output_dims), len(proven.entry_dims)):
            raise Unsplittable(_CHANGED)
        if shard_scope.attention_calls < plan.attention_calls:
            raise Unsplittable("it has bypassed the attention interface, unlike when it was proven")
        dims = iter(proven.entry_dims + plan.output_dims)
        shards.write_back(lambda tensor: join(tensor, next(dims)))
        return map_tensors(lambda tensor: join(tensor, next(dims)), output)

    def _shared(self, tensor: Tensor) -> Tensor:
        """Returns an unsharded argument in a form whose gradient is averaged over the group, once for all layers."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        if id(tensor) not in self._wholes:
            self._wholes[id(tensor)] = tensor, self._call.region.shared(tensor)
        return self._wholes[id(tensor)][1]
