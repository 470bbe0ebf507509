"""Sorts tokens by expert and sums them back, on the NPU's fused operators. Every token goes to ``top_k`` experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.gradients import TensorFunction


def is_supported(operator: str, tokens: Tensor, top_k: int = 1) -> bool:
    """Says whether an operator takes these tokens, [tokens, hidden], with ``top_k`` experts for each."""
    import torch_npu

    limits = {
        "a torch_npu without this operator": not hasattr(torch_npu, operator),
        "a dtype other than bfloat16": tokens.dtype != torch.bfloat16,  # the only one that every release documents
        "no tokens": not top_k * tokens.numel(),
        "over 512 experts for each token, or 2**24 rows": top_k > 512 or top_k * len(tokens) >= 2**24 - 1,
    }
    return devices.is_supported(operator, limits)


def permute(tokens: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
    """Copies each token of [tokens, hidden] once for each of its ``experts`` [tokens, top_k], sorted by expert.

    It returns those rows, and the ``places`` [tokens, top_k] at which they are.
    """
    permuted, places = _Permute.apply(tokens, experts)
    return permuted, places


def unpermute(permuted: Tensor, places: Tensor, sources: Tensor) -> Tensor:
    """Sums the rows of each token. ``places`` is as ``permute`` returns it, and ``sources`` has each row's token."""
    return _Unpermute.apply(permuted, places, sources)


def sources_of(places: Tensor) -> Tensor:
    """Returns the token that each permuted row is a copy of."""
    tokens = torch.arange(len(places), device=places.device)[:, None].expand_as(places).flatten()
    return torch.empty_like(tokens).scatter_(0, places.flatten().long(), tokens)


class _Permute(TensorFunction):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        import torch_npu

        permuted, places = torch_npu.npu_moe_token_permute(tokens, experts)
        ctx.save_for_backward(places := places.view(experts.shape))
        return permuted, places

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _grad_places: Tensor) -> tuple[Tensor, None]:
        (places,) = ctx.saved_tensors
        return unpermute(grad_output, places, sources_of(places)), None


class _Unpermute(TensorFunction):
    """Has a backward of its own, since the operator's would keep all permuted rows for the weights' gradient."""

    @staticmethod
    def forward(ctx: Any, permuted: Tensor, places: Tensor, sources: Tensor) -> Tensor:
        import torch_npu

        ctx.save_for_backward(sources)
        weights = permuted.new_ones(places.shape)  # their shape is how the operator learns top_k
        output: Tensor = torch_npu.npu_moe_token_unpermute(permuted, places.flatten(), weights)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return grad_output.index_select(0, ctx.saved_tensors[0]), None, None
