"""Corrects the gradients of multi-latent attention under tensor parallelism."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches.megatron import process_groups


def sum_shared_key_gradient(original: Function) -> Function:
    """Sums the gradient of the rotary key, which all heads share, over the tensor-parallel group."""

    @wraps(original)
    def get_query_key_value_tensors(self: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = original(self, *args, **kwargs)
        key, group = tensors[1], process_groups.of(self).tp
        if key.requires_grad and group.size() > 1 and not _is_summed_already(self):
            key.register_hook(partial(_summed, rotary_dim=self.config.qk_pos_emb_head_dim, group=group))
        return tensors

    return get_query_key_value_tensors


def _is_summed_already(layer: Any) -> bool:
    """Says whether the shared key is gathered along the sequence, in which case that gather's backward does the sum."""
    config = layer.config
    full_size = config.kv_lora_rank + config.qk_pos_emb_head_dim
    return bool(config.sequence_parallel and len(layer.linear_kv_down_proj.weight) == full_size)


def _summed(gradient: Tensor, rotary_dim: int, group: dist.ProcessGroup) -> Tensor:
    """Sums the rotary part of a key gradient, [..., num_heads, head_dim], over all ranks' heads into the first."""
    total = gradient[..., -rotary_dim:].sum(-2).contiguous()
    dist.all_reduce(total, group=group)
    gradient = gradient.clone(memory_format=torch.contiguous_format)
    gradient[..., -rotary_dim:] = 0
    gradient[..., 0, -rotary_dim:] = total
    return gradient


def keep_query_norm_gradient(original: Function) -> Function:
    """Marks ``q_layernorm``'s gradients to be averaged over the tensor-parallel group, as each rank has them whole."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if hasattr(self, "q_layernorm") and not self.config.sequence_parallel:
            for parameter in self.q_layernorm.parameters():
                parameter.average_gradients_across_tp_domain = True

    return __init__


def average_marked_norms(original: Function) -> Function:
    """Averages the ``q_layernorm`` gradients marked ``average_gradients_across_tp_domain``, which 0.12 sums."""

    @wraps(original)
    def _allreduce_layernorm_grads(model: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, config, *args, **kwargs)
        for name, parameter in (item for chunk in model for item in chunk.named_parameters()):
            is_marked = "q_layernorm" in name and getattr(parameter, "average_gradients_across_tp_domain", False)
            if is_marked and config.qk_layernorm and parameter.requires_grad:
                getattr(parameter, "main_grad", parameter.grad).div_(process_groups.Global().tp.size())
        return result

    return _allreduce_layernorm_grads
