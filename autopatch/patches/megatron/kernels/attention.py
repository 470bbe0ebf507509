"""Sends calls of ``DotProductAttention`` to the attention kernel."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels.attention import AttentionOptions, Packing, attend, attend_packed
from autopatch.patches import context
from autopatch.patches.megatron.kernels import readings
from autopatch.patches.stock_torch import Replaced

_CAUSAL_TYPES = ("causal", "padding_causal", "causal_bottom_right")
_REPLACED = Replaced("baddbmm", "bmm", "softmax", "dropout")
_DATA_PARALLEL = "megatron.core.distributed.distributed_data_parallel"


@dataclass
class AttentionCall:
    """Its fields are the arguments of ``forward``. Tensors are [tokens, batch, heads, width]."""

    module: Any
    query: Tensor
    key: Tensor
    value: Tensor
    attention_mask: Tensor | None
    attn_mask_type: Any = None
    attention_bias: Tensor | None = None
    packed_seq_params: Any = None

    @property
    def window(self) -> tuple[int, int] | None:
        window: tuple[int, int] | None = getattr(self.module.scale_mask_softmax, "window_size", None)
        return window

    @property
    def is_causal(self) -> bool:
        """Whether causality must be added to the mask."""
        # On top of a cache the argument says no_mask, even for a chunk of several tokens.
        types = (self.module.attn_mask_type, self.attn_mask_type)
        if not any(kind is not None and kind.name in _CAUSAL_TYPES for kind in types):
            return False
        mask = self.attention_mask
        has_row_for_each_query = mask is not None and mask.dim() > 1 and mask.size(-2) > 1
        if has_row_for_each_query and self.packed_seq_params is None:
            return self.causality_always_holds
        return True

    @property
    def causality_always_holds(self) -> bool:
        """In Transformer Engine's layer it does. In the stock one, a square mask or a window takes its place."""
        return bool(getattr(self.module, "causality_always_holds", False))

    @property
    def band(self) -> tuple[int, int]:
        """How many keys a query sees on each side; -1 is all."""
        left, right = self.window or (-1, -1)
        return left, 0 if self.is_causal and (right == -1 or self.causality_always_holds) else right

    @property
    def sinks(self) -> Tensor | None:
        return getattr(self.module, "softmax_offset", None)

    def is_beyond_stock(self) -> bool:
        """Whether Megatron's own forward would raise, or would overlook part of what is asked."""
        if self.attention_bias is not None or self.packed_seq_params is not None:
            return True
        if self.window is not None:
            return self.attention_mask is not None or min(self.window) < 0 or self.band != tuple(self.window)
        if len(self.query) == 1 or not self.is_causal:
            return False
        builds_the_mask = self.attention_mask is None and self.module.attn_mask_type.name == "causal"
        return not self._mask_hides_the_future() and (not builds_the_mask or len(self.query) != len(self.key))

    def _mask_hides_the_future(self) -> bool:
        """As the mask of Megatron's data loader does."""
        mask, shape = self.attention_mask, (len(self.query), len(self.key))
        if mask is None or mask.dtype != torch.bool or mask.shape[2:] != shape:
            return False
        return readings.once(mask, "hides the future", lambda: not (~mask).triu_(shape[1] - shape[0] + 1).any())

    def suits_the_kernel(self) -> bool:
        """Not if someone watches or changes the weights, which the kernel never builds."""
        softmax, dropout = self.module.scale_mask_softmax, self.module.attention_dropout
        is_stock = (
            type(softmax).__module__ == "megatron.core.fusions.fused_softmax"
            and getattr(softmax.mask_func, "__module__", None) == "megatron.core.transformer.utils"
            and type(dropout) is torch.nn.Dropout
        )
        kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
        hooks = (hook for part in (softmax, dropout) for kind in kinds for hook in getattr(part, kind).values())
        # With overlap_param_gather, Megatron hooks every module to wait for its parameters. These two have none.
        return is_stock and all(getattr(hook, "__module__", None) == _DATA_PARALLEL for hook in hooks)

    def run(self) -> Tensor:
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        options = self._options()
        if self.value.requires_grad and self.value._base is not self.query._base:
            # As views, they would keep the whole output of the projection alive until backward.
            self.key, self.value = self.key.contiguous(), self.value.contiguous()
        # With sequence parallelism, the whole block runs on the rank's own random stream already.
        forks = options.dropout and not self.module.config.sequence_parallel
        with get_cuda_rng_tracker().fork() if forks else nullcontext():
            return self._batched(options) if self.packed_seq_params is None else self._packed(options)

    def _options(self) -> AttentionOptions:
        module = self.module
        left, right = self.band
        sinks = self.sinks
        mask = _four_dimensions(self.attention_mask) if self.packed_seq_params is None else None
        sizes = self.query.shape[:2], len(self.key)
        return AttentionOptions(
            # Scaling by layer divides the first factor and multiplies the second.
            scale=module.softmax_scale * (module.scale_mask_softmax.scale or 1),
            left=None if left == -1 else left,
            right=None if right == -1 else right,
            attn_mask=mask,
            bias=_four_dimensions(self.attention_bias),
            sinks=None if sinks is None else sinks.to(self.query.device),
            dropout=module.attention_dropout.p if module.attention_dropout.training else 0.0,
            shared=None if mask is None else readings.once(mask, (left, right, *sizes), dict),
        )

    def _batched(self, options: AttentionOptions) -> Tensor:
        query, key, value = (part.permute(1, 2, 0, 3) for part in (self.query, self.key, self.value))
        output = attend(query, key, value, options, inference=not self.module.training)
        if (blank := self._blank_rows(options)) is not None:
            # Megatron hides with a finite score, so a query that sees no key gets the mean of all values.
            mean = value.mean(2, keepdim=True).repeat_interleave(query.size(1) // value.size(1), 1)
            output = torch.where(blank, mean.to(output.dtype), output)
        return output.permute(2, 0, 1, 3).flatten(2).contiguous()

    def _blank_rows(self, options: AttentionOptions) -> Tensor | None:
        if options.attn_mask is None or options.sinks is not None or self.window is not None:
            return None
        return options.once("rows without keys", partial(_rows_without_keys, options.attn_mask))

    def _packed(self, options: AttentionOptions) -> Tensor:
        packed = self.packed_seq_params
        if packed.cu_seqlens_q is None or any(part.dim() == 4 and part.size(1) != 1 for part in (self.query, self.key)):
            raise ValueError('packed sequences need cu_seqlens_q and a batch of one (qkv_format "thd")')
        queries = _packing(packed.cu_seqlens_q, packed.cu_seqlens_q_padded)
        keys = queries if packed.cu_seqlens_kv is None else _packing(packed.cu_seqlens_kv, packed.cu_seqlens_kv_padded)
        query, key, value = (part.flatten(1, -2) for part in (self.query, self.key, self.value))
        output = attend_packed(query, key, value, queries, keys, options)
        return output.reshape(*self.query.shape[:-2], -1)


def _four_dimensions(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]


def _rows_without_keys(mask: Tensor) -> Tensor | None:
    blank = mask.all(-1, keepdim=True)
    return blank if blank.any() else None


def _packing(boundaries: Tensor, with_padding: Tensor | None) -> Packing:
    edges = readings.on_host(boundaries).tolist()
    starts = edges if with_padding is None else readings.on_host(with_padding).tolist()
    return Packing(starts[:-1], [end - start for start, end in pairwise(edges)])


def _routing(original: Function, rule: str, takes: Callable[[AttentionCall], bool]) -> Function:
    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            call = AttentionCall(self, *args, **kwargs)
        except TypeError:  # an argument that this version of Megatron has added
            return original(self, *args, **kwargs)
        if not takes(call):
            return original(self, *args, **kwargs)
        try:
            return call.run()
        except ValueError as error:
            raise context.refusal(rule, f"in layer {self.layer_number}, {error}.") from None

    return forward


def beyond_stock(original: Function) -> Function:
    return _routing(original, "megatron-layers.attention", AttentionCall.is_beyond_stock)


def flash(original: Function) -> Function:
    def takes(call: AttentionCall) -> bool:
        return call.suits_the_kernel() and not _REPLACED.why_changed()

    return _routing(original, "kernels-megatron.attention", takes)


def with_head_sizes(original: Function) -> Function:
    @wraps(original)
    def __init__(
        self: Any, *args: Any, k_channels: int | None = None, v_channels: int | None = None, **kwargs: Any
    ) -> None:
        if k_channels is not None and len(args) < 6 and kwargs.get("softmax_scale") is None:
            kwargs["softmax_scale"] = k_channels**-0.5
        original(self, *args, **kwargs)
        if v_channels is not None:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    return __init__
