"""Grouped GEMM for mixture-of-experts layers: multiplies each expert's tokens by that expert's weight matrix."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.gradients import TensorFunction

_MAX_MATRICES = 128  # the most separate matrices that one call of npu_grouped_matmul takes
_SPLIT_ROWS, _SPLIT_INNER = 0, 2  # values of group_type


def grouped_matmul(tokens: Tensor, matrices: Tensor | Sequence[Tensor], counts: Tensor | Sequence[int]) -> Tensor:
    """Multiplies [tokens, in], sorted by expert, by [experts, in, out], and returns [tokens, out].

    ``counts`` holds the number of tokens of each expert. An expert with no tokens still gets a gradient, which data
    parallelism waits for. Counts that are on an NPU are not validated, as that would be a host sync.
    """
    if isinstance(counts, Tensor):
        if devices.is_npu(counts):
            return grouped_matmul_by_ends(tokens, matrices, counts.cumsum(0))
        counts = counts.tolist()
    if len(counts) != len(matrices) or sum(counts) != len(tokens):
        raise ValueError(f"{len(tokens)} tokens and {len(matrices)} experts do not fit the counts {list(counts)}")
    if (operands := _npu_operands(tokens, matrices)) is None:
        return _loop_over_experts(tokens, matrices, list(counts))
    ends = devices.from_host(torch.tensor(list(accumulate(counts)), device="cpu"), tokens.device)
    return _GroupedMatmul.apply(ends, *operands)


def grouped_matmul_by_ends(tokens: Tensor, matrices: Tensor | Sequence[Tensor], ends: Tensor) -> Tensor:
    """Does ``grouped_matmul`` with cumulative counts on the tokens' device. Tokens past the last end give zeros."""
    if ends.shape != (len(matrices),):
        raise ValueError(f"there are {len(matrices)} experts, and their offsets have the shape {tuple(ends.shape)}")
    if (operands := _npu_operands(tokens, matrices)) is None:
        edges = [0, *ends.tolist()]
        output = _loop_over_experts(tokens[: edges[-1]], matrices, [stop - start for start, stop in pairwise(edges)])
        return F.pad(output, (0, 0, 0, len(tokens) - edges[-1]))
    # The operator's groups must cover every token, so the last expert takes the leftover ones, zeroed.
    is_leftover = torch.arange(len(tokens), device=tokens.device) >= ends[-1]
    covering = F.pad(ends[:-1].long(), (0, 1), value=len(tokens))
    return _GroupedMatmul.apply(covering, operands[0].masked_fill(is_leftover[:, None], 0), *operands[1:])


def _loop_over_experts(tokens: Tensor, matrices: Tensor | Sequence[Tensor], counts: list[int]) -> Tensor:
    each = matrices.unbind() if isinstance(matrices, Tensor) else matrices
    return torch.cat([part @ matrix for part, matrix in zip(tokens.split(counts), each, strict=True)])


def _npu_operands(tokens: Tensor, matrices: Tensor | Sequence[Tensor]) -> list[Tensor] | None:
    """Returns [tokens, *matrices] after autocast, or None if ``npu_grouped_matmul`` cannot take them."""
    if not devices.is_npu(tokens):
        return None
    tokens, *parts = devices.autocast_inputs(tokens, *([matrices] if isinstance(matrices, Tensor) else matrices))
    limits = {
        devices.NOT_AN_NPU_FLOAT: tokens.dtype not in devices.NPU_FLOATS,
        "mixed dtypes": any(part.dtype != tokens.dtype for part in parts),
        "no tokens": not tokens.numel(),
        "a matrix dimension of 65,536 or more": max(parts[0].shape[-2:]) >= 65536,
        "over 1,024 experts": len(matrices) > 1024,
    }
    return [tokens, *parts] if devices.is_supported("npu_grouped_matmul", limits) else None


class _GroupedMatmul(TensorFunction):
    """Gives ``npu_grouped_matmul`` a backward. ``matrices`` is one 3-D stack, or a 2-D matrix for each expert."""

    @staticmethod
    def forward(ctx: Any, ends: Tensor, tokens: Tensor, *matrices: Tensor) -> Tensor:
        import torch_npu

        ctx.save_for_backward(ends, tokens, *matrices)
        weights = list(matrices)
        if weights[0].dim() == 2 and (tokens.dtype == torch.float32 or len(weights) > _MAX_MATRICES):
            weights = [torch.stack(weights)]  # the operator takes these only as one tensor
        outputs: list[Tensor] = torch_npu.npu_grouped_matmul(
            [tokens.contiguous()], weights, group_list=ends, split_item=2, group_type=_SPLIT_ROWS, group_list_type=0
        )
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        ends, tokens, *matrices = ctx.saved_tensors
        grad_tokens = None
        grad_matrices: Sequence[Tensor | None] = [None] * len(matrices)
        if ctx.needs_input_grad[1]:
            grad_tokens = _GroupedMatmul.apply(ends, grad_output, *(matrix.mT for matrix in matrices))
        if any(ctx.needs_input_grad[2:]):
            # Compute it in the parameter's own memory layout, or autograd would copy each gradient into that.
            if matrices[0].stride(-1) == 1:
                stacked = _WeightGradient.apply(ends, tokens, grad_output)
            else:
                stacked = _WeightGradient.apply(ends, grad_output, tokens).mT
            grad_matrices = [stacked] if matrices[0].dim() == 3 else stacked.unbind()
        return None, grad_tokens, *grad_matrices


class _WeightGradient(TensorFunction):
    """Computes ``left.T @ right`` over each expert's tokens: [tokens, m] and [tokens, n] give [experts, m, n]."""

    @staticmethod
    def forward(ctx: Any, ends: Tensor, left: Tensor, right: Tensor) -> Tensor:
        import torch_npu

        ctx.save_for_backward(ends, left, right)
        outputs: list[Tensor] = torch_npu.npu_grouped_matmul(
            [left.contiguous().mT], [right.contiguous()], group_list=ends, split_item=3, group_type=_SPLIT_INNER,
            group_list_type=0,
        )  # fmt: skip
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        ends, left, right = ctx.saved_tensors
        return None, _GroupedMatmul.apply(ends, right, grad_output.mT), _GroupedMatmul.apply(ends, left, grad_output)
