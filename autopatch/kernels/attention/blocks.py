"""Blockwise attention for any device: it handles a block of queries at a time, and recomputes each in backward.

Tensors are [batch, heads, seq, head_dim]. "Rows" and "columns" are those of the score matrix: queries and keys.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels.attention import sdpa, tiles
from autopatch.kernels.attention.options import AttentionOptions, slice_scores, unmask_empty_rows
from autopatch.kernels.gradients import TensorFunction, gradients_of, needs_formula

# Queries per block: few enough to stay in a CPU's cache, while an accelerator needs more to be kept busy.
CPU_ROWS, ACCELERATOR_ROWS = 128, 1024


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    if is_one_block(query):
        return _block(query, key, value, options)
    return _Recomputed.apply(query, key, value, options.bias, options.sinks, options.attn_mask, options)


def is_one_block(query: Tensor) -> bool:
    return bool(query.size(2) <= _block_size(query))


def _block_size(query: Tensor) -> int:
    return CPU_ROWS if query.device.type == "cpu" else ACCELERATOR_ROWS


def _block(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    output = sdpa.attend(query, key, value, options)
    return by_formula(query, key, value, options) if output is None else output


def scores_of(query: Tensor, key: Tensor, options: AttentionOptions) -> Tensor:
    """Returns the softmax's input before masking, [batch, num_heads, q_len, kv_len], in float32 or wider."""
    batch, num_heads, q_len, head_dim = query.shape
    num_kv_heads, kv_len = key.shape[1:3]
    rows = num_heads // num_kv_heads * q_len  # fold each GQA group into the rows, to repeat no key
    precise = torch.promote_types(query.dtype, torch.float32)
    if options.changes_scores:  # these stand in for kernels that never round a score to half precision
        query, key = query.to(precise), key.to(precise)
    scores = (query * options.scale).reshape(batch, num_kv_heads, rows, head_dim) @ key.transpose(-1, -2)
    scores = scores.view(batch, num_heads, q_len, kv_len).to(precise)
    if options.softcap > 0:
        scores = (scores / options.softcap).tanh() * options.softcap
    if options.alibi_slopes is not None:
        own_keys = torch.arange(kv_len - q_len, kv_len, device=query.device) - options.shift
        distances = (own_keys[:, None] - torch.arange(kv_len, device=query.device)).abs()
        scores = scores - options.alibi_slopes.to(precise)[:, :, None, None] * distances
    return scores if options.bias is None else scores + options.bias.to(precise)


def _masked(scores: Tensor, options: AttentionOptions) -> Tensor:
    attn_mask = options.mask(scores.size(2), scores.size(3), scores.device)
    return scores if attn_mask is None else scores.masked_fill(attn_mask, -torch.inf)


@torch.no_grad()
def log_sum_exp(query: Tensor, key: Tensor, options: AttentionOptions) -> Tensor:
    """Returns the logsumexp of each query's visible scores, [batch, num_heads, q_len], and -inf if it has none."""
    precise = torch.promote_types(query.dtype, torch.float32)
    query, key = query.to(precise), key.to(precise)
    result = query.new_full(query.shape[:3], -torch.inf)
    with torch.autocast(query.device.type, enabled=False):
        for rows, columns, block in _blocks(query, key, options):
            result[:, :, rows] = _masked(scores_of(query[:, :, rows], key[:, :, columns], block), block).logsumexp(-1)
    return result


def by_formula(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Computes attention from matmuls and a softmax. It builds all the scores, and can be differentiated twice."""
    batch, num_heads, q_len, _ = query.shape
    num_kv_heads, kv_len, v_head_dim = value.shape[1:]
    rows = num_heads // num_kv_heads * q_len
    scores = scores_of(query, key, options)
    fully_masked = None
    if (attn_mask := options.mask(q_len, kv_len, query.device)) is not None:
        attn_mask, fully_masked = unmask_empty_rows(attn_mask)
        scores = scores.masked_fill(attn_mask, -torch.inf)
    if options.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = options.sinks.to(scores.dtype).view(1, num_heads, 1, 1).expand(batch, -1, q_len, -1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :kv_len]
    weights = F.dropout(weights.to(value.dtype), options.dropout)
    output = (weights.reshape(batch, num_kv_heads, rows, kv_len) @ value).view(batch, num_heads, q_len, v_head_dim)
    return output if fully_masked is None else output.masked_fill(fully_masked, 0)


def _blocks(query: Tensor, key: Tensor, options: AttentionOptions) -> Iterator[tuple[slice, slice, AttentionOptions]]:
    return options.query_blocks(query.size(2), key.size(2), _block_size(query))


def _slice_block(tensors: Sequence[Tensor | None], rows: slice, columns: slice) -> list[Tensor | None]:
    """Slices (query, key, value, bias, sinks), or their gradients, down to one block."""
    query, key, value, bias, sinks = tensors
    return [
        None if query is None else query[:, :, rows],
        None if key is None else key[:, :, columns],
        None if value is None else value[:, :, columns],
        None if bias is None else slice_scores(bias, rows, columns),
        sinks,
    ]


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.default_generator.get_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.default_generator.set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def _with_rng_state(state: Tensor | None, device: torch.device) -> Iterator[None]:
    if state is None:
        yield
        return
    current = _random_state(device)
    _set_random_state(state, device)
    try:
        yield
    finally:
        _set_random_state(current, device)


def _by_key_head(tensor: Tensor, key: Tensor) -> Tensor:
    """Folds each GQA group of [batch, num_heads, q_len, width] into the rows."""
    return tensor.reshape(*key.shape[:2], -1, tensor.size(3))


def _forward(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor | None]:
    scores = _masked(scores_of(query, key, options), options)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = (scores - lse.masked_fill(lse == -torch.inf, 0)).exp()
    random_state = _random_state(query.device) if options.dropout else None
    if options.dropout:
        weights = weights * _kept(weights, options.dropout)
    output = _by_key_head(weights.to(value.dtype), key) @ value
    return output.view(*query.shape[:3], value.size(3)), lse[..., 0], random_state


def _kept(weights: Tensor, dropout: float) -> Tensor:
    """Draws dropout's factors. They are contiguous, as the draws follow the order in memory."""
    return F.dropout(weights.new_ones(weights.shape), dropout)


def _backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    options: AttentionOptions,
    random_state: Tensor | None,
) -> list[Tensor]:
    """Differentiates the softmax by hand, since its sum is over other keys too. Autograd does the scores."""
    has_bias_gradient = options.bias is not None and options.bias.requires_grad
    inputs = [query, key, *([options.bias] if options.bias is not None and has_bias_gradient else [])]
    leaves = [part.detach().requires_grad_() for part in inputs]
    with torch.enable_grad():
        scores = scores_of(leaves[0], leaves[1], replace(options, bias=leaves[2]) if has_bias_gradient else options)
    dropped = weights = (_masked(scores, options) - lse[..., None]).exp()
    if options.dropout:
        with _with_rng_state(random_state, query.device):
            dropped = weights * _kept(weights, options.dropout)
    grad_rows = _by_key_head(grad_output, key)
    grad_value = _by_key_head(dropped.to(value.dtype), key).mT @ grad_rows
    means = (grad_output.to(lse.dtype) * output).sum(-1, keepdim=True)
    grad_scores = dropped * (grad_rows.to(lse.dtype) @ value.to(lse.dtype).mT).view(scores.shape) - weights * means
    grad_query, grad_key, *grad_bias = torch.autograd.grad(scores, leaves, grad_scores)
    return [grad_query, grad_key, grad_value, *grad_bias]


KERNEL = tiles.Kernel(_blocks, _forward, _backward)


class _Recomputed(TensorFunction):
    """Runs attention block by block and saves only the inputs, so backward recomputes each block.

    torch's checkpoint is not used, because it would sum hundreds of blocks' key gradients in half precision.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
        attn_mask: Tensor | None,
        options: AttentionOptions,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, bias, sinks, attn_mask)
        ctx.options = replace(options, bias=None, sinks=None, attn_mask=None)
        ctx.random_state = _random_state(query.device) if options.dropout else None
        output = query.new_zeros(*query.shape[:3], value.size(-1))
        # SDPA picks its kernel by what needs a gradient, so backward could draw another dropout mask.
        compute = by_formula if options.dropout else _block
        for rows, columns, block in _blocks(query, key, options):
            output[:, :, rows] = _on_parts(
                compute, block, *_slice_block((query, key, value, bias, sinks), rows, columns)
            )
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, attn_mask = ctx.saved_tensors
        query, key = inputs[:2]
        is_by_formula = needs_formula(grad_output)
        wanted = [index for index in range(len(inputs)) if ctx.needs_input_grad[index]]
        grad_inputs: list[Tensor | None] = [None] * len(inputs)
        for index in wanted:
            accum_dtype = torch.promote_types(inputs[index].dtype, torch.float32)
            # new_zeros gives a batched tensor if grad_output is one, as for a Jacobian.
            grad_inputs[index] = grad_output.new_zeros(inputs[index].shape, dtype=accum_dtype)

        with _with_rng_state(ctx.random_state, query.device), torch.autocast(query.device.type, enabled=False):
            for rows, columns, block in _blocks(query, key, replace(ctx.options, attn_mask=attn_mask)):
                with torch.enable_grad():
                    parts = _slice_block(inputs, rows, columns)
                formula = partial(_on_parts, by_formula if is_by_formula or block.dropout else _block, block)
                gradients = gradients_of(formula, parts, ctx.needs_input_grad, grad_output[:, :, rows])
                grad_slices: Any = _slice_block(grad_inputs, rows, columns)
                for index in wanted:
                    grad_slices[index].add_(gradients[index])
        return (*grad_inputs, None, None)  # autograd casts each to its input's dtype


def _on_parts(compute: Callable[..., Tensor], options: AttentionOptions, *parts: Any) -> Tensor:
    query, key, value, bias, sinks = parts
    return compute(query, key, value, replace(options, bias=bias, sinks=sinks))
