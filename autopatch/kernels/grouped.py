"""The product of each expert's tokens with that expert's matrix."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from autopatch.kernels import devices


def grouped_matmul(tokens: Tensor, matrices: Tensor | Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """Tokens are sorted by expert. An expert with none still gets a gradient, which data parallelism waits for."""
    if len(counts) != len(matrices) or sum(counts) != len(tokens):
        raise ValueError(f"{len(tokens)} tokens and {len(matrices)} experts do not fit the counts {list(counts)}")
    parts = [matrices] if isinstance(matrices, Tensor) else list(matrices)
    if devices.is_npu(tokens):
        tokens, *parts = devices.autocast_inputs(tokens, *parts)
        if devices.within_contract("npu_grouped_matmul", _npu_limits(tokens, parts)):
            return _OnNpu.apply(tokens, tuple(counts), *parts)
    each = parts[0].unbind() if isinstance(matrices, Tensor) else parts
    return torch.cat([part @ matrix for part, matrix in zip(tokens.split(list(counts)), each, strict=True)])


def _npu_limits(tokens: Tensor, matrices: list[Tensor]) -> dict[str, bool]:
    is_list = matrices[0].dim() == 2
    return {
        devices.NOT_AN_NPU_FLOAT: tokens.dtype not in devices.NPU_FLOATS,
        "mixed dtypes": any(matrix.dtype != tokens.dtype for matrix in matrices),
        "no tokens": not tokens.numel(),
        "a width of 65,536 or more": max(matrices[0].shape[-2:]) >= 65536,
        "separate float32 matrices": is_list and tokens.dtype == torch.float32,
        "over 128 separate matrices, or 1,024 stacked": len(matrices) > 128 if is_list else len(matrices[0]) > 1024,
    }


class _OnNpu(torch.autograd.Function):  # type: ignore[misc]
    """The operator has no backward, and no documented form that gives the matrices' gradients."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, counts: tuple[int, ...], *matrices: Tensor) -> Tensor:
        import torch_npu

        ctx.save_for_backward(tokens, *matrices)
        ctx.counts = counts
        ends = torch.tensor(list(accumulate(counts)), dtype=torch.int64, device=tokens.device)
        return torch_npu.npu_grouped_matmul(
            [tokens.contiguous()], list(matrices), group_list=ends, split_item=2, group_type=0, group_list_type=0
        )[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tokens, *matrices = ctx.saved_tensors
        of_tokens, of_matrices = None, [None] * len(matrices)
        if ctx.needs_input_grad[0]:
            of_tokens = _OnNpu.apply(upstream, ctx.counts, *(matrix.mT for matrix in matrices))
        if any(ctx.needs_input_grad[2:]):
            shares = zip(tokens.split(ctx.counts), upstream.split(ctx.counts), strict=True)
            of_matrices = [part.mT @ gradient for part, gradient in shares]
            of_matrices = [torch.stack(of_matrices)] if matrices[0].dim() == 3 else of_matrices
        return of_tokens, None, *of_matrices
