"""Gradients of multi-latent attention under tensor parallelism."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches.megatron import process_groups


def sum_shared_key_gradient(original: Function) -> Function:
    @wraps(original)
    def get_query_key_value_tensors(self: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = original(self, *args, **kwargs)
        key, group = tensors[1], process_groups.of(self).tp
        if key.requires_grad and group.size() > 1 and not _is_summed_already(self):
            key.register_hook(partial(_summed, width=self.config.qk_pos_emb_head_dim, group=group))
        return tensors

    return get_query_key_value_tensors


def _is_summed_already(layer: Any) -> bool:
    """In this one layout the shared key is gathered along the sequence, whose backward does the sum."""
    config = layer.config
    whole = config.kv_lora_rank + config.qk_pos_emb_head_dim
    return bool(config.sequence_parallel and len(layer.linear_kv_down_proj.weight) == whole)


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


def average_marked_norms(original: Function) -> Function:
    """0.12 does not read the mark above, and sums those gradients."""

    @wraps(original)
    def _allreduce_layernorm_grads(model: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, config, *args, **kwargs)
        for name, parameter in (item for chunk in model for item in chunk.named_parameters()):
            is_marked = "q_layernorm" in name and getattr(parameter, "average_gradients_across_tp_domain", False)
            if is_marked and config.qk_layernorm and parameter.requires_grad:
                getattr(parameter, "main_grad", parameter.grad).div_(process_groups.Global().tp.size())
        return result

    return _allreduce_layernorm_grads
