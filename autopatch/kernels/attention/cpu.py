"""Attention with sliding windows, masks and sinks, on the CPU flash kernel behind SDPA.

The kernel's forward and backward are called directly, so no block is recomputed. Tensors are [batch, heads, seq,
head_dim]. "Rows" and "columns" are those of the score matrix: queries and keys.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from autopatch.kernels import operands
from autopatch.kernels.attention import blocks, sdpa, tiles
from autopatch.kernels.attention.options import AttentionOptions
from autopatch.kernels.gradients import TensorFunction, gradients_of, needs_formula

# Queries per block. A block also scores keys that only some of its queries see, so a narrow window wants few.
_MIN_ROWS, _MAX_ROWS = 64, 256


def should_handle(query: Tensor, key: Tensor, options: AttentionOptions) -> bool:
    """Says whether this backend should take a call: one with sinks, or for which SDPA needs a [q_len, kv_len] mask."""
    if torch.compiler.is_compiling() or query.size(2) == 1 or not supports(query, options):
        return False
    return options.sinks is not None or sdpa.needs_square_mask(options, query.size(2), key.size(2))


def supports(query: Tensor, options: AttentionOptions) -> bool:
    if query.device.type != "cpu" or options.dropout or options.bias is not None or options.changes_scores:
        return False
    return _kernel_supports_gqa()


@cache
def _kernel_supports_gqa() -> bool:
    query, key = torch.empty(1, 2, 2, 8, device="cpu"), torch.empty(1, 1, 2, 8, device="cpu")
    return bool(torch._fused_sdp_choice(query, key, key, enable_gqa=True) == SDPBackend.FLASH_ATTENTION.value)


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    return _Flash.apply(query, key, value, options.sinks, options.attn_mask, options)


def _calls(query: Tensor, key: Tensor, options: AttentionOptions) -> Iterator[tiles.Tile]:
    """Yields the query slice, the key slice and the keyword arguments for each call of the flash kernel."""
    q_len, kv_len = query.size(2), key.size(2)

    def keywords(attn_mask: Tensor | None, num_keys: int, is_causal: bool = False) -> dict[str, Any]:
        mask = (
            None
            if attn_mask is None
            else query.new_zeros(*attn_mask.shape[:3], num_keys).masked_fill_(attn_mask, -torch.inf)
        )
        return {"dropout_p": 0.0, "is_causal": is_causal, "attn_mask": mask, "scale": options.scale}

    is_plain_causal = options.left is None and options.right == q_len - kv_len  # the kernel aligns top-left
    if (is_plain_causal or not options.has_window) and (options.attn_mask is None or options.attn_mask.size(2) == 1):
        yield slice(0, q_len), slice(0, kv_len), keywords(options.attn_mask, kv_len, is_plain_causal)
        return
    block_size = _MAX_ROWS
    if options.left is not None and options.right is not None:
        block_size = min(_MAX_ROWS, max(_MIN_ROWS, (options.left + options.right) // 32 * 16))
    last_shape, last = None, {}
    for rows, columns, block in options.query_blocks(q_len, kv_len, block_size):
        num_queries, num_keys = rows.stop - rows.start, columns.stop - columns.start
        if (shape := (num_queries, num_keys, block.left, block.right)) != last_shape or block.attn_mask is not None:
            last_shape, last = shape, keywords(block.mask(num_queries, num_keys, query.device), num_keys)
        yield rows, columns, last


def _forward(query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, Tensor, None]:
    output, lse = operands.FLASH(*sdpa.pad_to_same_head_dim(query, key, value), **keywords)
    return sdpa.unpadded(output, value), lse, None


def _backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    keywords: dict[str, Any],
    _draws: None,
) -> list[Tensor]:
    grads = operands.FLASH_BACKWARD(*sdpa.pad_to_same_head_dim(grad_output, query, key, value, output), lse, **keywords)
    return list(map(sdpa.unpadded, grads, (query, key, value)))


KERNEL = tiles.Kernel(_calls, _forward, _backward)


class _Flash(TensorFunction):
    """Runs the CPU flash kernel over blocks of queries, and adds attention sinks.

    A sink only adds a term to each row's logsumexp. Given the corrected logsumexp, the kernel's own backward is right.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        attn_mask: Tensor | None,
        options: AttentionOptions,
    ) -> Tensor:
        output, lse, _ = tiles.forward(KERNEL, query, key, value, options)
        if sinks is not None:
            lse = lse.masked_fill(lse == -torch.inf, 0)  # a sink may be -inf too
            with_sinks = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
            # Not in place: selective checkpointing may have kept the kernel's output.
            output, lse = (output * (lse - with_sinks).exp()[..., None]).to(output.dtype), with_sinks
        ctx.save_for_backward(query, key, value, sinks, attn_mask, output, lse)
        ctx.options = replace(options, sinks=None, attn_mask=None)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, attn_mask, output, lse = ctx.saved_tensors
        options = replace(ctx.options, attn_mask=attn_mask)
        if needs_formula(grad_output):

            def formula(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
                return blocks.by_formula(query, key, value, replace(options, sinks=sinks))

            return (*gradients_of(formula, (query, key, value, sinks), ctx.needs_input_grad, grad_output), None, None)

        grads = tiles.backward(KERNEL, grad_output, query, key, value, output, lse, options)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            sink_weights = (sinks.to(lse.dtype)[:, None] - lse).exp_()
            grad_sinks = -(sink_weights * (grad_output * output).sum(-1, dtype=lse.dtype)).sum((0, 2))
        return (*grads, grad_sinks, None, None)
