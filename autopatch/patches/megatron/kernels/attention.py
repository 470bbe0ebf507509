"""Sends calls of ``DotProductAttention`` to the attention kernel."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, wraps
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels.attention import AttentionOptions, Packing, attend, attend_packed
from autopatch.patches import context
from autopatch.patches.megatron.documents.masks import DocumentMask
from autopatch.patches.megatron.kernels import readings
from autopatch.patches.stock_torch import Replaced

_CAUSAL_TYPES = ("causal", "padding_causal", "causal_bottom_right")
_REPLACED = Replaced("baddbmm", "bmm", "softmax", "dropout")
_DATA_PARALLEL = "megatron.core.distributed.distributed_data_parallel"


@dataclass
class AttentionCall:
    """One call of ``DotProductAttention.forward``, with ``module`` as its ``self``.

    Query, key and value are [seq, batch, num_heads, head_dim], or [tokens, num_heads, head_dim] if packed. Key and
    value may have fewer heads. ``attention_mask`` is True where a query may not attend.
    """

    module: Any
    query: Tensor
    key: Tensor
    value: Tensor
    attention_mask: Tensor | None
    attn_mask_type: Any = None
    attention_bias: Tensor | None = None
    packed_seq_params: Any = None

    @property
    def lengths(self) -> tuple[int, int]:
        """Returns the numbers of queries and of keys that the mask covers."""
        return len(self.query), len(self.key)

    @property
    def window(self) -> tuple[int, int] | None:
        window: tuple[int, int] | None = getattr(self.module.scale_mask_softmax, "window_size", None)
        return window

    @property
    def is_causal(self) -> bool:
        """Says whether causal masking must be applied on top of ``attention_mask``."""
        # With a KV cache the argument says no_mask, even for a chunk of several tokens.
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
        """Says whether a causal layer stays causal when it is given a full mask or a window.

        Transformer Engine's layer does. In Megatron's own, the mask or the window replaces causal masking.
        """
        return bool(getattr(self.module, "causality_always_holds", False))

    @property
    def kernel_window(self) -> tuple[int, int]:
        """Returns how many keys a query sees to its left and right, causal masking included. -1 means all."""
        left, right = self.window or (-1, -1)
        return left, 0 if self.is_causal and (right == -1 or self.causality_always_holds) else right

    @property
    def sinks(self) -> Tensor | None:
        """Returns the attention sinks, one logit for each head, or None."""
        return getattr(self.module, "softmax_offset", None)

    @property
    def documents(self) -> Packing | None:
        """Returns the documents that the mask stands for, if they can run as packed sequences in its place."""
        mask = self.attention_mask
        if not isinstance(mask, DocumentMask) or not mask.is_pending or self.attention_bias is not None:
            return None
        fits = self.packed_seq_params is None and mask.shape == (self.query.size(1), 1, *self.lengths)
        return mask.packing if fits else None

    def is_beyond_stock(self) -> bool:
        """Says whether Megatron's own forward would raise on this call, or would ignore part of it."""
        if self.attention_bias is not None or self.packed_seq_params is not None:
            return True
        if self.window is not None:
            return self.attention_mask is not None or min(self.window) < 0 or self.kernel_window != tuple(self.window)
        if len(self.query) == 1 or not self.is_causal:
            return False
        builds_the_mask = self.attention_mask is None and self.module.attn_mask_type.name == "causal"
        return not self._mask_is_causal() and (not builds_the_mask or len(self.query) != len(self.key))

    def _mask_is_causal(self) -> bool:
        """Says whether the mask hides every future token, as the mask from Megatron's data loader does."""
        mask, shape = self.attention_mask, (len(self.query), len(self.key))
        if mask is None or mask.dtype != torch.bool or mask.shape[2:] != shape:
            return False
        if self.documents is not None:
            return True
        return readings.once(mask, "hides the future", lambda: not (~mask).triu_(shape[1] - shape[0] + 1).any())

    def suits_the_kernel(self) -> bool:
        """Says whether softmax and dropout are unmodified and unhooked, as the kernel never calls them."""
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
        """Runs the kernel, and returns [seq, batch, num_heads * head_dim], or [tokens, num_heads * head_dim]."""
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        documents = self.documents
        options = self._options(self.attention_mask if self.packed_seq_params is None and documents is None else None)
        if self.value.requires_grad and self.value._base is not self.query._base:
            # As views, they would keep the whole output of the projection alive until backward.
            self.key, self.value = self.key.contiguous(), self.value.contiguous()
        # With sequence parallelism, the whole block runs on the rank's own random stream already.
        forks = options.dropout and not self.module.config.sequence_parallel
        with get_cuda_rng_tracker().fork() if forks else nullcontext():
            if documents is not None:
                return self._by_document(documents, replace(options, right=0))
            return self._batched(options) if self.packed_seq_params is None else self._packed(options)

    def _options(self, mask: Tensor | None) -> AttentionOptions:
        module = self.module
        left, right = self.kernel_window
        sinks = self.sinks
        mask = _as_4d(mask)
        sizes = self.query.size(1), *self.lengths
        return AttentionOptions(
            # apply_query_key_layer_scaling divides the first factor by the layer number and multiplies the second.
            scale=module.softmax_scale * (module.scale_mask_softmax.scale or 1),
            left=None if left == -1 else left,
            right=None if right == -1 else right,
            attn_mask=mask,
            bias=_as_4d(self.attention_bias),
            sinks=None if sinks is None else sinks.to(self.query.device),
            dropout=module.attention_dropout.p if module.attention_dropout.training else 0.0,
            shared=None if mask is None else readings.once(mask, (left, right, *sizes), dict),
        )

    def _batched(self, options: AttentionOptions) -> Tensor:
        query, key, value = (part.permute(1, 2, 0, 3) for part in (self.query, self.key, self.value))
        output = attend(query, key, value, options, inference=not self.module.training)
        if (fully_masked := self._fully_masked_rows(options)) is not None:
            # Megatron masks with a finite score, so a query that sees no key gets the mean of all values.
            mean = value.mean(2, keepdim=True).repeat_interleave(query.size(1) // value.size(1), 1)
            output = torch.where(fully_masked, mean.to(output.dtype), output)
        return output.permute(2, 0, 1, 3).flatten(2).contiguous()

    def _fully_masked_rows(self, options: AttentionOptions) -> Tensor | None:
        if options.attn_mask is None or options.sinks is not None or self.window is not None:
            return None
        return options.once("rows without keys", partial(_rows_without_keys, options.attn_mask))

    def _by_document(self, documents: Packing, options: AttentionOptions) -> Tensor:
        query, key, value = (part.transpose(0, 1).flatten(0, 1) for part in (self.query, self.key, self.value))
        output = attend_packed(query, key, value, documents, documents, options)
        return output.reshape(self.query.size(1), len(self.query), -1).transpose(0, 1).contiguous()

    def packings(self) -> tuple[Packing, Packing]:
        """Returns the packed sequences of the queries and of the keys."""
        packed = self.packed_seq_params
        if packed.cu_seqlens_q is None or any(part.dim() == 4 and part.size(1) != 1 for part in (self.query, self.key)):
            raise ValueError('packed sequences need cu_seqlens_q and a batch of one (qkv_format "thd")')
        queries = _packing(packed.cu_seqlens_q, packed.cu_seqlens_q_padded)
        keys = queries if packed.cu_seqlens_kv is None else _packing(packed.cu_seqlens_kv, packed.cu_seqlens_kv_padded)
        return queries, keys

    def _packed(self, options: AttentionOptions) -> Tensor:
        queries, keys = self.packings()
        query, key, value = (part.flatten(1, -2) for part in (self.query, self.key, self.value))
        output = attend_packed(query, key, value, queries, keys, options)
        return output.reshape(*self.query.shape[:-2], -1)


def _as_4d(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]


def _rows_without_keys(mask: Tensor) -> Tensor | None:
    fully_masked = mask.all(-1, keepdim=True)
    return fully_masked if fully_masked.any() else None


def _packing(cu_seqlens: Tensor, cu_seqlens_padded: Tensor | None) -> Packing:
    edges = readings.on_host(cu_seqlens).tolist()
    starts = edges if cu_seqlens_padded is None else readings.on_host(cu_seqlens_padded).tolist()
    return Packing(starts[:-1], [end - start for start, end in pairwise(edges)])


def _dispatching(original: Function, rule: str, use_kernel: Callable[[AttentionCall], bool]) -> Function:
    """Wraps the forward to send the calls that ``use_kernel`` accepts to the kernel, and the rest to the original."""

    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            call = AttentionCall(self, *args, **kwargs)
        except TypeError:  # an argument that this version of Megatron has added
            return original(self, *args, **kwargs)
        if not use_kernel(call):
            return original(self, *args, **kwargs)
        try:
            return call.run()
        except ValueError as error:
            raise context.refusal(rule, f"in layer {self.layer_number}, {error}.") from None

    return forward


def beyond_stock(original: Function) -> Function:
    """Uses the kernel only for the calls that Megatron's own forward cannot compute correctly."""
    return _dispatching(original, "megatron-layers.attention", AttentionCall.is_beyond_stock)


def flash(original: Function) -> Function:
    """Uses the kernel for every call, unless the script has changed or hooked a step that the kernel would skip."""

    def use_kernel(call: AttentionCall) -> bool:
        return call.suits_the_kernel() and not _REPLACED.why_changed()

    return _dispatching(original, "kernels-megatron.attention", use_kernel)


def with_head_sizes(original: Function) -> Function:
    """Lets the constructor take ``k_channels`` and ``v_channels``, the head sizes that latent attention passes."""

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
