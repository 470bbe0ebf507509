"""Lets ``LLaVAModel`` use sequence and context parallelism without Transformer Engine."""

from __future__ import annotations

from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.arguments import editing
from autopatch.patches.megatron import extensions, te_names
from autopatch.patches.megatron.context_parallel.layout import zigzag_ranges


def as_with_transformer_engine(module: ModuleType) -> None:
    te_names.as_if_installed(module)
    context.assign(module, "HAVE_TEX", True)
    context.assign(module, "tex", SimpleNamespace(thd_get_partitioned_indices=_partitioned_indices))


def unpacked_unless_thd(original: Function) -> Function:
    """Drops ``packed_seq_params`` of the format "sbhd", whose lengths say only where each row's padding starts.

    The language model is causal, so no token sees the padding after it.
    """
    if extensions.works(extensions.TE):
        return original
    return editing(original, packed_seq_params=lambda given: None if given and given.qkv_format == "sbhd" else given)


def _partitioned_indices(cu_seqlens: Tensor, total_tokens: int, cp_size: int, cp_rank: int) -> Tensor:
    """Returns the positions of this rank's tokens in a packed batch, each of whose sequences is cut in zigzag order."""
    boundaries = cu_seqlens.tolist()
    try:
        if boundaries[-1] != total_tokens:
            raise ValueError(f"cu_seqlens_q_padded ends at {boundaries[-1]}, but the batch has {total_tokens} tokens")
        ranges = zigzag_ranges(boundaries, cp_size, cp_rank)
    except ValueError as error:
        raise context.refusal("megatron-training.llava", f"{error}.") from None
    return torch.cat([torch.arange(span.start, span.stop) for span in ranges]).to(cu_seqlens.device)
