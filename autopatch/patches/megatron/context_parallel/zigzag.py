"""Supports ``context_parallel_size`` without Transformer Engine. The script splits each batch, in zigzag order."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.megatron import extensions, process_groups
from autopatch.patches.megatron.context_parallel import attention, streams, support
from autopatch.patches.megatron.context_parallel.layout import Layout, zigzag_ranges
from autopatch.patches.megatron.kernels import readings
from autopatch.patches.megatron.kernels.attention import AttentionCall

if TYPE_CHECKING:
    import torch.distributed as dist

_RULE = "megatron-parallel.context-parallel-size"


def with_all_to_all(original: Function) -> Function:
    """Lets ``DotProductAttention`` take ``context_parallel_size`` above 1, by Ulysses or a ring."""
    is_counted = context.cp_size() > 1

    @wraps(original)
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if config.context_parallel_size == 1:
            return original(self, config, *args, **kwargs)  # type: ignore[no-any-return]
        unsplit = copy.copy(config)  # other layers share it
        unsplit.context_parallel_size = 1
        original(self, unsplit, *args, **kwargs)
        self.config, self.cp_group = config, group_of(self)
        if cause := _obstacle(self):
            raise context.refusal(_RULE, f"context_parallel_size={config.context_parallel_size}, and {cause}.")
        if self.cp_group.size() > 1:
            # Set on the instance, so that no other patch or subclass takes a shard for the whole sequence.
            self.forward = partial(_forward, self, is_counted)
        return None

    return __init__


def group_of(module: Any) -> dist.ProcessGroup:
    from megatron.core import parallel_state

    of_layer = getattr(process_groups.of(module), "cp", None)
    group: dist.ProcessGroup = of_layer or parallel_state.get_context_parallel_group()
    return group


def why_wrong_size(module: Any) -> str | None:
    from megatron.core import parallel_state

    is_default = module.cp_group is parallel_state.get_context_parallel_group(check_initialized=False)
    if is_default and (size := module.cp_group.size()) != module.config.context_parallel_size:
        return f"initialize_model_parallel was given {size}. Give both the same size"
    return None


def _obstacle(module: Any) -> str | None:
    """Says why this layer cannot run with its ``context_parallel_size``, or returns None."""
    config, size = module.config, module.cp_group.size()
    if (cause := why_wrong_size(module)) or size == 1:
        return cause
    try:
        attention.ring_size(module, size, module.num_attention_heads_per_partition)
    except ValueError as error:
        return str(error)
    if module.attention_type == "cross":
        return f"layer {module.layer_number} has cross-attention, whose keys may or may not be split. Use --cp instead"
    if getattr(config, "mtp_num_layers", None) and not config.calculate_per_token_loss:
        return (
            "multi-token prediction would divide each rank's loss by its own count of tokens. "
            "Set calculate_per_token_loss=True, or use --cp instead"
        )
    if method := support.foreign_code(type(module)):
        return f"{method} is not Megatron's, and would see only a part of each sequence"
    return None


def _forward(module: Any, is_counted: bool, *args: Any, **kwargs: Any) -> Tensor:
    call = AttentionCall(module, *args, **kwargs)
    has_dropout = module.training and module.attention_dropout.p
    try:
        layout = _layout(call)
        if call.packed_seq_params is None:
            mask, bias = _gather_mask(_mask(call, layout), layout), _gather_mask(call.attention_bias, layout)
            call = replace(call, attention_mask=mask, attention_bias=bias)
        with streams.rank_local_rng(module.cp_group.rank()) if has_dropout else nullcontext():
            output = attention.attend(call, layout, _RULE)
    except ValueError as error:
        raise context.refusal(_RULE, f"in layer {module.layer_number}, {error}.") from None
    if is_counted:
        outcomes.count_layer(attention.COUNTED_AS, type(module).__name__)
    return output


def _layout(call: AttentionCall) -> Layout:
    if len(call.key) != len(call.query):
        raise ValueError(f"there are {len(call.query)} queries and {len(call.key)} keys; they must be the same tokens")
    return layout_of(call.module.cp_group, len(call.query), call.packed_seq_params)


def layout_of(group: dist.ProcessGroup, tokens: int, packed: Any) -> Layout:
    """Returns the layout in which each rank has ``tokens``, cut from one sequence or from each of the packed ones."""
    total = tokens * group.size()
    if getattr(packed, "cp_group", None) not in (None, group) or getattr(packed, "local_cp_size", None) is not None:
        raise ValueError("packed_seq_params has a context-parallel group of its own, which needs Transformer Engine")
    if packed is None or packed.qkv_format != "thd" or packed.cu_seqlens_q is None:
        return Layout.zigzag(group, [0, total])
    cu_seqlens = _cu_seqlens(packed)
    if (cu_seqlens[0], cu_seqlens[-1]) != (0, total):
        raise ValueError(
            f"the packed sequences run from {cu_seqlens[0]} to {cu_seqlens[-1]}, and the {group.size()} ranks "
            f"hold {total} tokens. cu_seqlens must count the tokens of all ranks"
        )
    return Layout.zigzag(group, cu_seqlens)


def _cu_seqlens(packed: Any) -> list[int]:
    padded = packed.cu_seqlens_q_padded
    return list(readings.on_host(packed.cu_seqlens_q if padded is None else padded).tolist())


def _mask(call: AttentionCall, layout: Layout) -> Any:
    mask, local_len = call.attention_mask, len(call.query)
    if torch.is_tensor(mask) and mask.shape[-2:] == (local_len, local_len):
        mask = attention.real_mask(call, layout.split.total, layout.split.total)
    return mask[-1] if isinstance(mask, (tuple, list)) else mask


def _gather_mask(scores: Tensor | None, layout: Layout) -> Tensor | None:
    """Returns a mask or bias for the whole sequence, all-gathering the dimension that was split, if any.

    Megatron splits a mask's rows and keeps its columns whole. A padding mask is split like the tokens, or not at all.
    """
    if scores is None or scores.dim() < 2:
        return scores
    local_len, (rows, columns) = layout.split.sizes[0], scores.shape[-2:]
    if rows == local_len and columns == local_len:
        raise ValueError(
            f"the attention mask or bias is {tuple(scores.shape)}, which covers only this rank's keys. "
            f"It needs a column for each of the {layout.split.total} tokens"
        )
    if local_len not in (rows, columns):
        return scores
    gather = partial(layout.gather, scores, scores.dim() - (2 if rows == local_len else 1))
    # A bias may need a gradient in one pass and none in the next, so only a boolean mask is cached.
    return readings.once(scores, (layout.group, local_len), gather) if scores.dtype == torch.bool else gather()


def refuse_a_cache(original: Function) -> Function:
    """Makes a context-parallel layer raise if it is given a KV cache, which would hold only this rank's tokens."""

    @wraps(original)
    def adjust(self: Any, inference_context: Any, *args: Any, **kwargs: Any) -> Any:
        if inference_context is not None and getattr(vars(self.core_attention).get("forward"), "func", 0) is _forward:
            raise context.refusal(
                "megatron-parallel.context-parallel-cache",
                f"a key cache needs whole sequences, and context_parallel_size={self.config.context_parallel_size}. "
                "Generate with a model of size 1, or use --cp instead.",
            )
        return original(self, inference_context, *args, **kwargs)

    return adjust


def weigh_router_losses(original: Function) -> Function:
    """Undoes the division of the MoE auxiliary losses by ``context_parallel_size`` under a per-token loss."""

    @wraps(original)
    def forward_step_calc_loss(
        model: Any, output_tensor: Any, loss_func: Any, config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(model, output_tensor, loss_func, config, *args, **kwargs)
        is_split = getattr(config, "num_moe_experts", None) is not None and config.context_parallel_size > 1
        if is_split and config.calculate_per_token_loss:
            from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

            # The original has just set it. Each rank has a share of the loss, and multiplies by a share of the tokens.
            MoEAuxLossAutoScaler.main_loss_backward_scale.mul_(config.context_parallel_size)
        return result

    return forward_step_calc_loss


def cut_packed_batch(original: Function) -> Function:
    """Selects this rank's tokens of a packed (THD) batch without Transformer Engine."""
    if extensions.works(extensions.TE):
        return original

    @wraps(original)
    def get_thd_batch_on_this_cp_rank(
        batch: Any, cu_seqlens: Any, cu_seqlens_padded: Any, max_seqlen: Any, cp_size: int | None = None,
        cp_rank: int | None = None, **kwargs: Any,
    ) -> Any:  # fmt: skip
        from megatron.core import parallel_state

        batch, packed = original(batch, cu_seqlens, cu_seqlens_padded, max_seqlen, 1, 0, **kwargs)
        size = parallel_state.get_context_parallel_world_size() if cp_size is None else cp_size
        if size <= 1:
            return batch, packed
        try:
            ranges = zigzag_ranges(
                _cu_seqlens(packed), size, parallel_state.get_context_parallel_rank() if cp_rank is None else cp_rank
            )
        except ValueError as error:
            raise context.refusal("megatron-parallel.context-parallel-packing", f"{error}.") from None
        for name, data in batch.items():
            if data is not None and name not in ("attention_mask", "cu_seqlens", "cu_seqlens_padded", "max_seqlen"):
                batch[name] = torch.cat([data.narrow(1, span.start, len(span)) for span in ranges], 1)
        return batch, packed

    return get_thd_batch_on_this_cp_rank
