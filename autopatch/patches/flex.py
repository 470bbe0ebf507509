"""Serves ``flex_attention`` where torch cannot: for training on a CPU, and on an NPU that has no compiler."""

from __future__ import annotations

import sys
from functools import wraps
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels import devices
from autopatch.kernels.attention import flex
from autopatch.patches import context

_RULE = "device-attention.flex"


def flex_attention(original: Function) -> Function:
    has_npu_compiler = context.device() == "npu" and any(metadata.distributions(name="triton-ascend"))
    module: Any = sys.modules["torch.nn.attention.flex_attention"]

    def is_left_to_torch(*tensors: Tensor) -> bool:
        if tensors[0].device.type == "npu":
            return has_npu_compiler and torch.compiler.is_compiling()
        may_train = torch.is_grad_enabled() or any(each.requires_grad for each in tensors)
        return tensors[0].device.type != "cpu" or not may_train

    @wraps(original)
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Function | None = None,
        block_mask: Any = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        kernel_options: Any = None,  # these only tune the GPU's kernel
        **keywords: Any,
    ) -> Any:
        wanted = keywords.get("return_aux")
        with_stats = return_lse or (wanted is not None and any(wanted))
        # torch's compiled kernel for the CPU has no logsumexp.
        if is_left_to_torch(query, key, value) and not (with_stats and query.device.type == "cpu"):
            arguments = (score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options)
            return original(query, key, value, *arguments, **keywords)
        for name in keywords:
            if name != "return_aux":
                raise context.refusal(_RULE, f"flex_attention cannot take {name} on this device.")
        _check(query, key, value, block_mask, enable_gqa)
        outcomes.count_layer(_RULE, "flex_attention")
        scale = query.size(-1) ** -0.5 if scale is None else scale
        query, key, value = devices.autocast_inputs(query, key, value)
        with torch.autocast(query.device.type, enabled=False):
            output, lse, largest = flex.attend(query, key, value, score_mod, block_mask, scale, with_stats)
        if wanted is None:
            return (output, lse) if return_lse else output
        return output, module.AuxOutput(lse if wanted.lse else None, largest if wanted.max_scores else None)

    return attend


def _check(query: Tensor, key: Tensor, value: Tensor, block_mask: Any, enable_gqa: bool) -> None:
    """Raises ValueError for the mistakes that torch reports, and that slicing into blocks would hide."""
    if any(each.is_nested for each in (query, key, value)):
        raise context.refusal(_RULE, "flex_attention cannot take nested tensors on this device.")
    if any(each.dim() != 4 for each in (query, key, value)) or key.shape[:3] != value.shape[:3]:
        raise ValueError(f"query, key and value of {[tuple(each.shape) for each in (query, key, value)]} do not fit")
    if query.size(1) % key.size(1) or (query.size(1) != key.size(1) and not enable_gqa):
        raise ValueError(
            f"{query.size(1)} query heads do not fit {key.size(1)} key heads, with enable_gqa={enable_gqa}"
        )
    lengths = (query.size(2), key.size(2))
    if block_mask is not None and tuple(block_mask.seq_lengths) != lengths and block_mask.BLOCK_SIZE[0] < 2**30:
        raise ValueError(f"block_mask was created for the lengths {block_mask.seq_lengths}, and these are {lengths}")
