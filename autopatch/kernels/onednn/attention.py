"""The CPU flash kernel behind SDPA, and its backward, from products on oneDNN. Its memory is linear in the sequence.

Tensors are [batch, heads, seq, head_dim]. The query heads that share a key head are stacked into one matrix, whose rows
are ordered by position and then by head. A block of scores has some of these rows, and some keys as its columns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from autopatch.kernels import operands
from autopatch.kernels.onednn import primitives
from autopatch.kernels.stock import Stock

# The size of a block. A lone query head takes twice the queries, and _KEYS must be a multiple of that.
_QUERIES, _KEYS = 128, 1024
_MIN_TOKENS, _MIN_HEAD_DIM = 256, 32
_MIN_SCORES = 3 << 18  # for each key head and thread
_MAX_THREADS = 4  # the threads share each block here, and have whole heads to themselves in torch's kernel
_NOT_FINITE = Stock("NaN or infinity")


def why_stock(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> str:
    return _why_slower(query, key) or operands.why_not_attention(query, key, *args, **kwargs)


def why_stock_backward(*args: Any, **kwargs: Any) -> str:
    return _why_slower(*args[1:3]) or operands.why_not_attention_backward(*args, **kwargs)


def _why_slower(query: Tensor, key: Tensor) -> str:
    if query.dim() != 4 or key.dim() != 4:
        return operands.MISFIT
    scores = query.size(1) * query.size(2) * key.size(2)
    if min(query.size(2), key.size(2)) < _MIN_TOKENS or scores < _MIN_SCORES * key.size(1) * torch.get_num_threads():
        return "a short sequence"
    if query.size(3) < _MIN_HEAD_DIM:
        return "a small head"
    return f"more than {_MAX_THREADS} threads" if torch.get_num_threads() > _MAX_THREADS else primitives.why_off()


class _Head:
    """Holds one key head of one sample with its query heads, and computes their blocks of scores."""

    def __init__(
        self, place: tuple[int, int], query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float
    ) -> None:
        self.group = query.size(1) // key.size(1)
        self._place = place[0], slice(place[1] * self.group, (place[1] + 1) * self.group)
        self.query, self.key = self.stacked(query) * scale, key[place].contiguous()
        self._mask = None if mask is None else self.part(mask.expand(*query.shape[:3], key.size(2)))
        self._step = _QUERIES * (2 if self.group == 1 else 1)
        self._future = query.new_full((self._step, self._step), -torch.inf).triu_(1)[:, None] if is_causal else None

    def part(self, tensor: Tensor) -> Tensor:
        """Returns a view of the query heads, as [seq, group, ...]."""
        return tensor[self._place].transpose(0, 1)

    def stacked(self, tensor: Tensor) -> Tensor:
        return self.part(tensor).contiguous().view(tensor.size(2) * self.group, -1)

    def store(self, tensor: Tensor, stacked: Tensor) -> None:
        (part := self.part(tensor)).copy_(stacked.view(part.shape))

    def row_blocks(self) -> list[slice]:
        return operands.spans(len(self.query), self._step * self.group)

    def scores(self, rows: slice) -> Iterator[tuple[slice, Tensor]]:
        """Yields each block of keys that these rows can see, with its masked scores."""
        first, end = rows.start // self.group, rows.stop // self.group
        for keys in operands.spans(len(self.key) if self._future is None else min(end, len(self.key)), _KEYS):
            scores = self.multiply(self.query[rows], self.key[keys].t())
            by_position = scores.view(end - first, self.group, -1)
            if self._mask is not None:
                by_position.add_(self._mask[first:end, :, keys])
            if self._future is not None and keys.stop > first:
                by_position[..., first - keys.start :].add_(self._future[: end - first, :, : keys.stop - first])
            yield keys, scores

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """Leaves the ragged blocks at the sequence's end to MKL, since their shapes may never come again."""
        is_even = all(side % _QUERIES == 0 or side == self.key.size(1) for side in (*left.shape, right.size(1)))
        return (primitives.on_onednn if is_even else primitives.on_mkl)(left, right)


def _exp_(tensor: Tensor) -> Tensor:
    return tensor.mul_(math.log2(math.e)).exp2_()  # torch's exp calls MKL, and takes three times as long


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...] | Stock:
    """Returns the output and each row's logsumexp. As in torch, both are 0 for a query whose keys are all masked."""
    scale = query.size(3) ** -0.5 if scale is None else scale
    output, lse = operands.attention_outputs(operands.FLASH, (query, key, value))
    for place in product(range(len(key)), range(key.size(1))):
        head, values = _Head(place, query, key, is_causal, attn_mask, scale), value[place].contiguous()
        # For each row: the largest score so far, and the sums of exp(score - largest) with and without the values.
        largest = query.new_full((len(head.query), 1), torch.finfo(query.dtype).min)
        weighted, total = torch.zeros_like(head.query), torch.zeros_like(largest)
        for rows in head.row_blocks():
            for keys, scores in head.scores(rows):
                top = torch.maximum(scores.amax(1, keepdim=True), largest[rows])
                decay, weights = _exp_(largest[rows] - top), _exp_(scores.sub_(top))
                total[rows].mul_(decay).add_(weights.sum(1, keepdim=True))
                weighted[rows].mul_(decay).add_(head.multiply(weights, values[keys]))
                largest[rows] = top
        if not weighted.sum().isfinite():  # torch's kernel decides how far a NaN spreads
            return _NOT_FINITE
        is_empty = total == 0
        head.store(output, weighted.div_(total.masked_fill_(is_empty, 1)))
        head.store(lse, largest.masked_fill_(is_empty, 0).add_(total.log_()))
    return output, lse


def backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...] | Stock:
    scale = query.size(3) ** -0.5 if scale is None else scale
    grads = operands.attention_outputs(operands.FLASH_BACKWARD, (grad_output, query, key, value, output, lse))
    for place in product(range(len(key)), range(key.size(1))):
        head, values = _Head(place, query, key, is_causal, attn_mask, scale), value[place].contiguous()
        grad, logs = head.stacked(grad_output), head.stacked(lse)
        means = (grad * head.stacked(output)).sum(1, keepdim=True)
        grad_query = torch.zeros_like(head.query)
        # These two are transposed, since oneDNN would otherwise need a transposed copy of each block.
        grad_key, grad_value = (key.new_zeros(head.key.shape[::-1]) for _ in range(2))
        for rows in head.row_blocks():
            query_columns, grad_columns = head.query[rows].t().contiguous(), grad[rows].t().contiguous()
            for keys, scores in head.scores(rows):
                weights = _exp_(scores.sub_(logs[rows]))
                grad_value[:, keys].add_(head.multiply(grad_columns, weights))
                grad_scores = head.multiply(grad[rows], values[keys].t()).sub_(means[rows]).mul_(weights)
                grad_key[:, keys].add_(head.multiply(query_columns, grad_scores))
                grad_query[rows].add_(head.multiply(grad_scores, head.key[keys]))
        if not (grad_query.sum() + grad_key.sum()).isfinite():
            return _NOT_FINITE
        head.store(grads[0], grad_query.mul_(scale))
        grads[1][place], grads[2][place] = grad_key.t(), grad_value.t()
    return grads
