"""Passes blocks of keys and values between the places of a ring, and merges the attention to each.

Tensors are [seq, batch, heads, head_dim], with this place's tokens and this rank's heads. A block goes straight from
its owner to each place that reads it, so it holds only the tokens that are read there, and its gradient goes straight
back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from autopatch.kernels.attention import AttentionOptions, partial
from autopatch.kernels.attention.options import slice_scores
from autopatch.kernels.gradients import TensorFunction
from autopatch.parallel import spans
from autopatch.parallel.ring.plan import Step, Tile
from autopatch.parallel.ulysses import new_like

_connected: WeakSet[dist.ProcessGroup] = WeakSet()


class _Message(NamedTuple):
    """A send and a receive that are in flight."""

    works: list[Any]
    sent: Tensor  # which must stay alive until then
    received: Tensor

    def wait(self) -> Tensor:
        for work in self.works:
            work.wait()
        return self.received


class _Call(NamedTuple):
    """One call of the kernel: a tile, for heads that form equal GQA groups."""

    tile: Tile
    heads: slice
    key_heads: slice

    def queries(self, tensor: Tensor) -> Tensor:
        """Returns the call's part of a tensor with a row for each query, as [batch, heads, seq, ...]."""
        return tensor[self.tile.queries, self.tile.batch, self.heads].movedim(0, 2)

    def keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.tile.keys, self.tile.batch, self.key_heads].movedim(0, 2)

    def batch_and_heads(self, tensor: Tensor) -> Tensor:
        """Slices the first two dimensions, except where they broadcast."""
        batch = self.tile.batch if tensor.size(0) > 1 else slice(None)
        return tensor[batch, self.heads if tensor.size(1) > 1 else slice(None)]

    def scores(self, tensor: Tensor) -> Tensor:
        return self.batch_and_heads(slice_scores(tensor, self.tile.rows, self.tile.columns))

    def options(self, whole: AttentionOptions, total: int) -> AttentionOptions:
        tile = whole.within(self.tile.rows, self.tile.columns, total, total)
        given = {name: getattr(tile, name) for name in ("attn_mask", "bias", "alibi_slopes")}
        cut: dict[str, Any] = {name: self.batch_and_heads(item) for name, item in given.items() if item is not None}
        return replace(tile, **cut)


@dataclass(frozen=True)
class Ring:
    """This rank's place in one ring."""

    group: dist.ProcessGroup
    ranks: Sequence[int]  # the job's rank at each place, starting from this one
    steps: list[Step]
    runs: list[tuple[slice, slice]]  # as ``Heads.runs`` gives them
    total: int  # the length of the sequence

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self.group not in _connected:
            # NCCL needs all ranks in a group's first call, and a step leaves out those with nothing to pass.
            dist.all_reduce(query.new_zeros(1, dtype=torch.float32), group=self.group)
            _connected.add(self.group)
        rest = replace(options, sinks=None, bias=None, attn_mask=None, shared=None)
        return _Attention.apply(query, key, value, options.sinks, options.bias, options.attn_mask, rest, self)

    def post(self, sent: Tensor, distance: int, tokens: int) -> _Message:
        """Starts to send to ``distance`` places after this one, and to receive ``tokens`` from as many before it."""
        sent, received = sent.contiguous(), sent.new_empty(tokens, *sent.shape[1:])
        both = (dist.irecv, received, self.ranks[-distance]), (dist.isend, sent, self.ranks[distance])
        operations = [dist.P2POp(start, tensor, peer, self.group) for start, tensor, peer in both if tensor.numel()]
        return _Message(dist.batch_isend_irecv(operations) if operations else [], sent, received)

    def blocks(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, list[_Call], Sequence[Tensor]]]:
        """Yields each step's number, calls, and keys and values, while the next block is in flight.

        Step 0 comes in two parts, first and last, so that backward's last message also has work to overlap.
        """

        def fetch(number: int) -> _Message:
            step = self.steps[number]
            return self.post(torch.cat([spans.selected(x, step.sent) for x in (key, value)], 3), number, step.received)

        own = self._calls(0)
        half, messages = (len(own) + 1) // 2, [fetch(1)]
        yield 0, own[:half], (key, value)
        for number in range(1, len(self.steps)):
            block = messages.pop().wait()
            if number + 1 < len(self.steps):
                messages.append(fetch(number + 1))
            yield number, self._calls(number), block.split([key.size(3), value.size(3)], 3)
            del block
        yield 0, own[half:], (key, value)

    def _calls(self, number: int) -> list[_Call]:
        return [_Call(tile, *run) for tile in self.steps[number].tiles for run in self.runs]


def _merge(output: Tensor, lse: Tensor, part: partial.Partial) -> None:
    """Adds the attention to one more block of keys, in place."""
    share = (part.lse - lse).sigmoid().masked_fill(part.lse == -torch.inf, 0)[..., None]
    output.mul_(1 - share).addcmul_(part.output, share)
    lse.copy_(torch.logaddexp(lse, part.lse))


class _Attention(TensorFunction):
    """Saves this place's query, key, value, output and logsumexp. Backward fetches the other blocks again."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        bias: Tensor | None,
        attn_mask: Tensor | None,
        rest: AttentionOptions,
        ring: Ring,
    ) -> Tensor:
        options, precise = replace(rest, bias=bias, attn_mask=attn_mask), torch.promote_types(query.dtype, torch.float)
        output = new_like(query, *query.shape[:3], value.size(3), dtype=precise).zero_()
        lse = query.new_full(query.shape[:3], -torch.inf, dtype=precise)
        if sinks is not None:  # a sink is a key whose value is zero
            lse.copy_(sinks)
        ctx.rest, ctx.ring, ctx.states = rest, ring, []
        for _, calls, (keys, values) in ring.blocks(key, value):
            for call in calls:
                tile = call.options(options, ring.total)
                part = partial.forward(call.queries(query), call.keys(keys), call.keys(values), tile)
                _merge(call.queries(output), call.queries(lse), part)
                ctx.states.append(part.state)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, bias, attn_mask, output, lse)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, bias, attn_mask, output, lse = ctx.saved_tensors
        ring, states, widths = ctx.ring, iter(ctx.states), [key.size(3), value.size(3)]
        options = replace(ctx.rest, bias=None if bias is None else bias.detach(), attn_mask=attn_mask)
        grad_query = new_like(query, *query.shape, dtype=lse.dtype).zero_()
        grad_bias = lse.new_zeros(bias.shape) if ctx.needs_input_grad[4] else None
        grad_own = lse.new_zeros(*key.shape[:3], sum(widths))  # of keys and values, side by side as in a message
        returning: list[tuple[_Message, Step]] = []

        def run(call: _Call, block: Sequence[Tensor], grad_block: Tensor) -> None:
            gradients = partial.backward(
                call.queries(grad_output), call.queries(query), call.keys(block[0]), call.keys(block[1]),
                call.queries(output), call.queries(lse), call.options(options, ring.total), next(states),
                grad_bias=None if grad_bias is None else call.scores(grad_bias),
            )  # fmt: skip
            sums = call.queries(grad_query), *call.keys(grad_block).split(widths, 3)
            for total, gradient in zip(sums, gradients, strict=True):
                total.add_(gradient)

        def add_returned(message: _Message, step: Step) -> None:
            for tokens, gradient in zip(step.sent, message.wait().split(list(map(len, step.sent))), strict=True):
                grad_own[spans.as_slice(tokens)].add_(gradient)

        for number, calls, block in ring.blocks(key, value):
            grad_block = lse.new_zeros(*block[0].shape[:3], sum(widths)) if number else grad_own
            for call in calls:
                run(call, block, grad_block)
            if returning:
                add_returned(*returning.pop())
            if number:
                step = ring.steps[number]
                returning.append((ring.post(grad_block.to(key.dtype), -number, spans.count(step.sent)), step))

        grad_sinks = None
        if ctx.needs_input_grad[3]:
            weights = (sinks.to(lse.dtype) - lse.masked_fill(lse == -torch.inf, 0)).exp()
            grad_sinks = -(weights * (grad_output * output).sum(3, dtype=lse.dtype)).sum((0, 1))
        return grad_query, *grad_own.split(widths, 3), grad_sinks, grad_bias, None, None, None
