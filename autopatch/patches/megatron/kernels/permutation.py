"""Sends the permutation of tokens for experts to the NPU's fused operators.

Both functions keep Megatron's meaning of ``sorted_indices``, the token of each row, so Megatron's own ``unpermute`` can
follow the fused ``permute``.
"""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels import devices, permutation
from autopatch.kernels.memo import TensorMemo

_PERMUTE, _UNPERMUTE = "npu_moe_token_permute", "npu_moe_token_unpermute"
_places = TensorMemo()  # by sorted_indices


def _is_ours(tokens: Tensor, given: dict[str, Any]) -> bool:
    # "fused" is set only if Transformer Engine works.
    return devices.is_npu(tokens) and not given.get("fused") and not torch.compiler.is_compiling()


def permute(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def fused_permute(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        tokens, routing_map = given["tokens"], given["routing_map"]
        if not (_is_ours(tokens, given) and (top_k := _top_k(tokens, routing_map, given))):
            return original(*args, **kwargs)
        experts = routing_map.bool().float().topk(top_k).indices
        permuted, places = permutation.permute(tokens, experts)
        sources = permutation.sources_of(places)
        _places.get(sources, len(tokens), lambda: places)
        chosen = given["probs"].gather(1, experts).flatten()
        return permuted, torch.zeros_like(chosen).scatter(0, places.flatten().long(), chosen), sources

    return fused_permute


def _top_k(tokens: Tensor, routing_map: Tensor, given: dict[str, Any]) -> int:
    """Returns how many experts every token has, or 0 if the operator cannot take the call. It is one host sync."""
    limits = {
        "padding to the experts' capacity": bool(given.get("drop_and_pad")),
        # That dispatcher sorts the probabilities itself, and the operator promises no order among an expert's tokens.
        "no probs, as with the allgather dispatcher": given.get("probs") is None,
    }
    if not (devices.is_supported(_PERMUTE, limits) and permutation.is_supported(_PERMUTE, tokens)):
        return 0
    counts = routing_map.bool().sum(1)
    fewest, most = torch.stack([counts.min(), counts.max()]).tolist()
    limits = {"tokens with different numbers of experts, as with a capacity": fewest != most}
    return most if devices.is_supported(_PERMUTE, limits) and permutation.is_supported(_PERMUTE, tokens, most) else 0


def unpermute(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def fused_unpermute(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        permuted, sources = given["permuted_tokens"], given["sorted_indices"]
        if _is_ours(permuted, given):
            places = _places_of(sources, given["restore_shape"][0])
            limits = {
                "tokens that the fused permutation did not sort": places is None,
                "probs to multiply by": given.get("probs") is not None,
            }
            is_supported = devices.is_supported(_UNPERMUTE, limits) and permutation.is_supported(_UNPERMUTE, permuted)
            if is_supported and places is not None:
                return permutation.unpermute(permuted, places, sources)
        return original(*args, **kwargs)

    return fused_unpermute


def _places_of(sources: Tensor, num_tokens: int) -> Tensor | None:
    """Returns each token's rows, [tokens, top_k], if ``permute`` above has made these indices."""
    if not outcomes.is_trial():
        return _places.get(sources, num_tokens, lambda: None)
    # --check runs on a copy of the indices, which the cache does not know.
    if not len(sources) or torch.bincount(sources.cpu(), minlength=num_tokens).unique().numel() != 1:
        return None
    return sources.cpu().argsort(stable=True).view(num_tokens, -1).int().to(sources.device)
