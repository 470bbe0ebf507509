"""Gradients of multi-latent attention under tensor parallelism."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.patches.arguments import Function


def sum_shared_key_gradient(original: Function) -> Function:
    @wraps(original)
    def get_query_key_value_tensors(self: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = original(self, *args, **kwargs)
        key, group = tensors[1], self.pg_collection.tp
        # In this one layout the shared key is gathered along the sequence, whose backward does the sum.
        is_duplicated = getattr(self.linear_kv_down_proj, "tp_group", None) is None
        if key.requires_grad and group.size() > 1 and not (self.config.sequence_parallel and is_duplicated):
            key.register_hook(partial(_summed, width=self.config.qk_pos_emb_head_dim, group=group))
        return tensors

    return get_query_key_value_tensors


def _summed(gradient: Tensor, width: int, group: dist.ProcessGroup) -> Tensor:
    """Every head ends in the same rotary key, so one head can carry the gradient of all ranks' heads."""
    total = gradient[..., -width:].sum(-2).contiguous()
    dist.all_reduce(total, group=group)
    gradient = gradient.clone(memory_format=torch.contiguous_format)
    gradient[..., -width:] = 0
    gradient[..., 0, -width:] = total
    return gradient


def keep_query_norm_gradient(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if hasattr(self, "q_layernorm") and not self.config.sequence_parallel:
            for parameter in self.q_layernorm.parameters():
                parameter.average_gradients_across_tp_domain = True

    return __init__
