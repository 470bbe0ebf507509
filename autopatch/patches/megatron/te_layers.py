"""Layers that take the place of Transformer Engine's, with its parameter names, built from Megatron's own."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import layers
from megatron.core.tensor_parallel import random as tracked
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from autopatch.patches.megatron import norms
from autopatch.patches.megatron.documents.masks import lengths_of
from autopatch.patches.megatron.extra_state import IgnoresExtraState, WithEmptyExtraState
from autopatch.patches.megatron.kernels import readings


def _placement(config: Any) -> dict[str, Any]:
    device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
    return {"device": device, "dtype": config.params_dtype}


class TENorm:
    def __new__(cls, config: Any, hidden_size: int, eps: float = 1e-5, has_residual: bool = False) -> Any:
        return norms.build(config, hidden_size, eps, **_placement(config))


class TEColumnParallelLinear(layers.ColumnParallelLinear):  # type: ignore[misc]
    pass


class TERowParallelLinear(layers.RowParallelLinear):  # type: ignore[misc]
    pass


class TELayerNormColumnParallelLinear(layers.ColumnParallelLinear):  # type: ignore[misc]
    recompute_norm = False

    def __init__(self, input_size: int, output_size: int, *, config: Any, **kwargs: Any) -> None:
        super().__init__(input_size, output_size, config=config, **kwargs)
        norm = norms.build(config, input_size, config.layernorm_epsilon, **_placement(config))
        self.eps, self.zero_centered_gamma = norm.eps, norm.zero_centered_gamma
        # An optimizer's saved state follows the order of the parameters, and Transformer Engine has the norm first.
        own = {"layer_norm_weight": norm.weight, "layer_norm_bias": getattr(norm, "bias", None)}
        self._parameters: dict[str, Any] = {**own, **self._parameters}

    def _normalize(self, x: Tensor) -> Tensor:
        return norms.normalize(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (self.recompute_norm and torch.is_grad_enabled()):
            return super().forward(self._normalize(x), *args, **kwargs)
        checkpoint = tracked.CheckpointWithoutOutput()
        output, bias = super().forward(checkpoint.checkpoint(self._normalize, x), *args, **kwargs)
        checkpoint.discard_output_and_register_recompute(output)
        return output, bias


class TELinear(WithEmptyExtraState):
    """A linear layer that is replicated on every tensor-parallel rank."""

    def __init__(
        self, input_size: int, output_size: int, *, parallel_mode: str | None, config: Any, init_method: Any,
        bias: bool, skip_bias_add: bool, skip_weight_param_allocation: bool = False,
        tp_comm_buffer_name: str | None = None, is_expert: bool = False, tp_group: Any = None,
        name: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if parallel_mode not in (None, "duplicated") or skip_weight_param_allocation:
            raise ValueError(
                'Without Transformer Engine, TELinear is only parallel_mode="duplicated", with a weight of its own. '
                "Use TEColumnParallelLinear or TERowParallelLinear."
            )
        self.config, self.skip_bias_add = config, skip_bias_add
        self.weight = nn.Parameter(torch.empty(output_size, input_size, **_placement(config)))
        self.bias = nn.Parameter(torch.zeros(output_size, **_placement(config))) if bias else None
        if config.perform_initialization:
            tracker, stream = tracked.get_cuda_rng_tracker(), tracked.get_data_parallel_rng_tracker_name()
            forks = tracker.is_initialized() and not config.use_cpu_initialization
            with tracker.fork(stream) if forks else nullcontext():  # the stream that is the same on every rank
                init_method(self.weight)
        for parameter in self.parameters():
            parameter.allreduce = not (is_expert and config.expert_model_parallel_size > 1)  # type: ignore[attr-defined]
            parameter.sequence_parallel = config.sequence_parallel and not is_expert  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.skip_bias_add:
            return F.linear(x, self.weight), self.bias
        return F.linear(x, self.weight, self.bias), None

    def backward_dw(self) -> None:
        pass

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        state = self.state_dict(prefix="", keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, None, sharded_offsets)


class TEDotProductAttention(IgnoresExtraState, DotProductAttention):  # type: ignore[misc]
    causality_always_holds = True
    if TYPE_CHECKING:
        attn_mask_type: Any  # Megatron's AttnMaskType

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        mask = self.real_mask(attention_mask, len(query), len(key))
        return super().forward(query, key, value, mask, *args, **kwargs)  # type: ignore[no-any-return]

    def real_mask(self, mask: Any, q_len: int, kv_len: int) -> Tensor | None:
        """Returns the mask to apply, or None if it is a placeholder that Transformer Engine would ignore."""
        if isinstance(mask, (tuple, list)):  # cross-attention: the padding of queries, then of keys
            mask = mask[-1]
        is_unread = self.attn_mask_type.name in ("causal", "no_mask")
        return None if is_unread and _is_placeholder(mask, q_len, kv_len) else mask


def _is_placeholder(mask: Tensor | None, q_len: int, kv_len: int) -> bool:
    """Says whether a mask cannot be meant: it has the wrong dtype or shape, or hides every token from itself.

    Transformer Engine never reads the mask of a causal or no_mask layer, so scripts pass anything, often ones or
    ``tril``.
    """
    if mask is None or mask.dtype != torch.bool or mask.dim() != 4:
        return True
    if lengths_of(mask) and mask.shape[2:] == (q_len, kv_len):  # reading its diagonal would build it
        return False
    if mask.size(2) not in (1, q_len) or mask.size(3) != kv_len:
        return True
    diagonal = mask.expand(-1, -1, q_len, -1).diagonal(kv_len - q_len, 2, 3)
    return readings.once(diagonal, "is all hidden", lambda: bool(diagonal.all()))
