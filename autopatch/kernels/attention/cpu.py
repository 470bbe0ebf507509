"""Windows, masks and sinks on SDPA's own CPU kernel, called directly so that no block is worked out twice."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from autopatch.kernels.attention import blocks, sdpa
from autopatch.kernels.attention.options import AttentionOptions
from autopatch.kernels.gradients import gradients_of, needs_formula

# A block also scores keys that only some of its rows see, so a narrow band wants few rows.
_FEWEST_ROWS, _MOST_ROWS = 64, 256


def takes(query: Tensor, key: Tensor, options: AttentionOptions) -> bool:
    """The calls for which the public function has no argument, or would build a square mask."""
    if query.device.type != "cpu" or query.size(2) == 1 or options.dropout or options.bias is not None:
        return False
    is_beyond_sdpa = options.sinks is not None or sdpa.needs_square_mask(options, query.size(2), key.size(2))
    return is_beyond_sdpa and not torch.compiler.is_compiling() and _kernel_groups_heads()


@cache
def _kernel_groups_heads() -> bool:
    query, key = torch.empty(1, 2, 2, 8, device="cpu"), torch.empty(1, 1, 2, 8, device="cpu")
    return bool(torch._fused_sdp_choice(query, key, key, enable_gqa=True) == SDPBackend.FLASH_ATTENTION.value)


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    output = _Flash.apply(*sdpa.equally_wide(query, key, value), options.sinks, options.attn_mask, options)
    return output if output.size(-1) == value.size(-1) else output[..., : value.size(-1)]


def _calls(query: Tensor, key: Tensor, options: AttentionOptions) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Rows, columns and the kernel's keywords, for each call of it."""
    queries, keys = query.size(2), key.size(2)

    def keywords(attn_mask: Tensor | None, width: int, is_causal: bool = False) -> dict[str, Any]:
        mask = (
            None
            if attn_mask is None
            else query.new_zeros(*attn_mask.shape[:3], width).masked_fill_(attn_mask, -torch.inf)
        )
        return {"dropout_p": 0.0, "is_causal": is_causal, "attn_mask": mask, "scale": options.scale}

    is_triangle = options.left is None and options.right == 0 and queries == keys
    if (is_triangle or not options.has_band) and (options.attn_mask is None or options.attn_mask.size(2) == 1):
        yield slice(0, queries), slice(0, keys), keywords(options.attn_mask, keys, is_triangle)
        return
    step = _MOST_ROWS if options.left is None else min(_MOST_ROWS, max(_FEWEST_ROWS, options.left // 32 * 16))
    last_shape, last = None, {}
    for rows, columns, block in options.plan(queries, keys, step):
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if (shape := (height, width, block.left, block.right)) != last_shape or block.attn_mask is not None:
            last_shape, last = shape, keywords(block.mask(height, width, query.device), width)
        yield rows, columns, last


class _Flash(torch.autograd.Function):  # type: ignore[misc]
    """A sink only adds to each row's sum of exponentials. Given the corrected sum, the kernel's backward is right."""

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
        batch, heads, queries, width = query.shape
        output = log_sum = None
        for rows, columns, keywords in _calls(query, key, options):
            part, part_log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, rows], key[:, :, columns], value[:, :, columns], **keywords
            )
            if part.size(2) == queries:
                output, log_sum = part, part_log_sum
                break
            if output is None or log_sum is None:
                output = query.new_zeros(batch, queries, heads, width).transpose(1, 2).detach()
                log_sum = part_log_sum.new_zeros(batch, heads, queries)
            output[:, :, rows], log_sum[:, :, rows] = part, part_log_sum
        assert output is not None and log_sum is not None, "the last query always has a key in its band"
        if sinks is not None:
            with_sinks = torch.logaddexp(log_sum, sinks.to(log_sum.dtype)[:, None])
            # Not in place: selective checkpointing may have kept the kernel's output.
            output, log_sum = (output * (log_sum - with_sinks).exp()[..., None]).to(output.dtype), with_sinks
        ctx.save_for_backward(query, key, value, sinks, attn_mask, output, log_sum)
        ctx.options = replace(options, sinks=None, attn_mask=None)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, attn_mask, output, log_sum = ctx.saved_tensors
        options = replace(ctx.options, attn_mask=attn_mask)
        if needs_formula(grad_output):

            def formula(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
                return blocks.by_formula(query, key, value, replace(options, sinks=sinks))

            return (*gradients_of(formula, (query, key, value, sinks), ctx.needs_input_grad, grad_output), None, None)

        totals: list[Tensor] = []
        for rows, columns, keywords in _calls(query, key, options):
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad_output[:, :, rows], query[:, :, rows], key[:, :, columns], value[:, :, columns],
                output[:, :, rows], log_sum[:, :, rows], **keywords,
            )  # fmt: skip
            if parts[0].shape == query.shape and parts[1].shape == key.shape:
                totals = parts
                break
            precise = torch.promote_types(key.dtype, torch.float32)  # many blocks add to one key's gradient
            totals = totals or [torch.zeros_like(query), *(torch.zeros_like(x, dtype=precise) for x in (key, value))]
            for total, share, part in zip(totals, (rows, columns, columns), parts, strict=True):
                total[:, :, share].add_(part)

        of_sinks = None
        if ctx.needs_input_grad[3]:
            sink_weights = (sinks.to(log_sum.dtype)[:, None] - log_sum).exp_()
            of_sinks = -(sink_weights * (grad_output * output).sum(-1, dtype=log_sum.dtype)).sum((0, 2))
        return (*totals, of_sinks, None, None)
