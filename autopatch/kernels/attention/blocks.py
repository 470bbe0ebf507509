"""Attention for a few queries at a time, on any device. Backward works each block out again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels.attention import sdpa
from autopatch.kernels.attention.options import AttentionOptions, open_blank_rows, rectangle
from autopatch.kernels.gradients import gradients_of, needs_formula

# Few enough to stay in a CPU's cache; an accelerator needs more to be kept busy.
CPU_ROWS, ACCELERATOR_ROWS = 128, 1024


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    if is_one_block(query):
        return _block(query, key, value, options)
    return _Recomputed.apply(query, key, value, options.bias, options.sinks, options.attn_mask, options)


def is_one_block(query: Tensor) -> bool:
    return bool(query.size(2) <= _rows(query))


def _rows(query: Tensor) -> int:
    return CPU_ROWS if query.device.type == "cpu" else ACCELERATOR_ROWS


def _block(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    output = sdpa.attend(query, key, value, options)
    return by_formula(query, key, value, options) if output is None else output


def by_formula(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    batch, heads, queries, width = query.shape
    groups, keys, value_width = value.shape[1:]
    rows = heads // groups * queries  # the heads of a group become rows, so that keys are not repeated
    scores = (query * options.scale).reshape(batch, groups, rows, width) @ key.transpose(-1, -2)
    scores = scores.view(batch, heads, queries, keys).to(torch.promote_types(query.dtype, torch.float32))
    if options.bias is not None:
        scores = scores + options.bias.to(scores.dtype)
    blank = None
    if (attn_mask := options.mask(queries, keys, query.device)) is not None:
        attn_mask, blank = open_blank_rows(attn_mask)
        scores = scores.masked_fill(attn_mask, -torch.inf)
    if options.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = options.sinks.to(scores.dtype).view(1, heads, 1, 1).expand(batch, -1, queries, -1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :keys]
    weights = F.dropout(weights.to(value.dtype), options.dropout)
    output = (weights.reshape(batch, groups, rows, keys) @ value).view(batch, heads, queries, value_width)
    return output if blank is None else output.masked_fill(blank, 0)


def _plan(query: Tensor, key: Tensor, options: AttentionOptions) -> Iterator[tuple[slice, slice, AttentionOptions]]:
    return options.plan(query.size(2), key.size(2), _rows(query))


def _cut(tensors: Any, rows: slice, columns: slice) -> list[Tensor | None]:
    """A block's share of the query, key, value, bias and sinks, or of their gradients."""
    query, key, value, bias, sinks = tensors
    return [
        None if query is None else query[:, :, rows],
        None if key is None else key[:, :, columns],
        None if value is None else value[:, :, columns],
        None if bias is None else rectangle(bias, rows, columns),
        sinks,
    ]


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.default_generator.get_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_random_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.default_generator.set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def _replaying(state: Tensor | None, device: torch.device) -> Iterator[None]:
    if state is None:
        yield
        return
    current = _random_state(device)
    _set_random_state(state, device)
    try:
        yield
    finally:
        _set_random_state(current, device)


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    """Not torch's checkpoint, which would add up hundreds of blocks' key gradients in half precision."""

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
        # SDPA picks a kernel by what needs a gradient, and two kernels would not drop the same weights.
        compute = by_formula if options.dropout else _block
        for rows, columns, block in _plan(query, key, options):
            output[:, :, rows] = _on_parts(compute, block, *_cut((query, key, value, bias, sinks), rows, columns))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, attn_mask = ctx.saved_tensors
        query, key = inputs[:2]
        is_by_formula = needs_formula(grad_output)
        wanted = [index for index in range(len(inputs)) if ctx.needs_input_grad[index]]
        totals: list[Tensor | None] = [None] * len(inputs)
        for index in wanted:
            precise = torch.promote_types(inputs[index].dtype, torch.float32)
            totals[index] = grad_output.new_zeros(inputs[index].shape, dtype=precise)  # vectorised, if upstream is

        with _replaying(ctx.random_state, query.device), torch.autocast(query.device.type, enabled=False):
            for rows, columns, block in _plan(query, key, replace(ctx.options, attn_mask=attn_mask)):
                with torch.enable_grad():
                    parts = _cut(inputs, rows, columns)
                formula = partial(_on_parts, by_formula if is_by_formula or block.dropout else _block, block)
                gradients = gradients_of(formula, parts, ctx.needs_input_grad, grad_output[:, :, rows])
                shares: Any = _cut(totals, rows, columns)
                for index in wanted:
                    shares[index].add_(gradients[index])
        return (*totals, None, None)  # autograd casts each to its input's dtype


def _on_parts(compute: Callable[..., Tensor], options: AttentionOptions, *parts: Any) -> Tensor:
    query, key, value, bias, sinks = parts
    return compute(query, key, value, replace(options, bias=bias, sinks=sinks))
