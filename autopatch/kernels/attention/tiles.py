"""Runs a kernel that gives each query's logsumexp over tiles of the score matrix, forward and backward.

Tensors are [batch, heads, seq, head_dim]. "Rows" and "columns" are those of the score matrix: queries and keys. A tile
has some of the rows, and every column that they can see.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopatch.kernels.attention.options import AttentionOptions, slice_scores

Tile = tuple[slice, slice, Any]  # its rows, its columns, and the kernel's own arguments for it
# The logsumexp that backward gives a query with no key. Its weights, exp(score - lse), are then 0 and never NaN.
NO_WEIGHTS = 1e30


class Kernel(NamedTuple):
    """Holds a back end's three functions."""

    # (query, key, options), where each query has a key in its window, and no side of the window is negative
    tiles: Callable[[Tensor, Tensor, AttentionOptions], Iterable[Tile]]
    # (query, key, value, arguments) -> (output, lse, what repeats the dropout)
    forward: Callable[..., tuple[Tensor, Tensor, Any]]
    # (grad_output, query, key, value, output, lse, arguments, what repeats the dropout) -> the gradients of query, key
    # and value, and then that of the bias if it requires one
    backward: Callable[..., Sequence[Tensor]]


def forward(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor, list[Any]]:
    """Returns the output, the logsumexp and each tile's dropout state. A query in no tile gets zeros and -inf."""
    batch, num_heads, q_len, _ = query.shape

    def blank() -> tuple[Tensor, Tensor]:
        lse = query.new_full(query.shape[:3], -torch.inf, dtype=torch.promote_types(query.dtype, torch.float32))
        return query.new_zeros(batch, q_len, num_heads, value.size(3)).transpose(1, 2).detach(), lse

    results, states = None, []
    for rows, columns, arguments in _tiles(kernel, query, key, options):
        output, lse, state = kernel.forward(query[:, :, rows], key[:, :, columns], value[:, :, columns], arguments)
        if output.size(2) == q_len:
            return output, lse, [state]
        results = results or blank()
        results[0][:, :, rows], results[1][:, :, rows] = output, lse
        states.append(state)
    return *(results or blank()), states


def backward(
    kernel: Kernel,
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    options: AttentionOptions,
    states: Sequence[Any] = (),
    grad_bias: Tensor | None = None,
) -> Sequence[Tensor]:
    """Returns the gradients of query, key and value, and adds that of the bias to ``grad_bias``."""

    def blank() -> list[Tensor]:
        accum_dtype = torch.promote_types(key.dtype, torch.float32)  # many tiles add to one key's gradient
        return [torch.zeros_like(query), *(torch.zeros_like(part, dtype=accum_dtype) for part in (key, value))]

    grads: list[Tensor] = []
    for index, (rows, columns, arguments) in enumerate(_tiles(kernel, query, key, options)):
        parts = kernel.backward(
            grad_output[:, :, rows], query[:, :, rows], key[:, :, columns], value[:, :, columns], output[:, :, rows],
            lse[:, :, rows], arguments, states[index] if states else None,
        )  # fmt: skip
        if grad_bias is not None:
            slice_scores(grad_bias, rows, columns).add_(parts[3])
        if parts[0].shape == query.shape and parts[1].shape == key.shape:
            return parts[:3]
        grads = grads or blank()
        for grad, span, part in zip(grads, (rows, columns, columns), parts[:3], strict=True):
            grad[:, :, span].add_(part)
    return grads or blank()


def _tiles(kernel: Kernel, query: Tensor, key: Tensor, options: AttentionOptions) -> Iterator[Tile]:
    """Leaves out the queries and keys that the window does not reach, and lets the kernel tile the rest."""
    q_len, kv_len = query.size(2), key.size(2)
    rows = options.queries_with_keys(q_len, kv_len)
    if rows.start == rows.stop or not query.numel():
        return
    columns = options.visible_keys(rows, q_len, kv_len)
    reached = options.within(rows, columns, q_len, kv_len)
    for tile_rows, tile_columns, arguments in kernel.tiles(query[:, :, rows], key[:, :, columns], reached):
        yield _moved(tile_rows, rows.start), _moved(tile_columns, columns.start), arguments


def _moved(span: slice, distance: int) -> slice:
    return slice(span.start + distance, span.stop + distance)
