"""Lets ``LLaVAModel`` use sequence and context parallelism without Transformer Engine."""

from __future__ import annotations

from types import ModuleType

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.arguments import editing
from autopatch.patches.megatron import extensions, te_names
from autopatch.patches.megatron.context_parallel import te_indices


def as_with_transformer_engine(module: ModuleType) -> None:
    te_names.as_if_installed(module)
    context.assign(module, "HAVE_TEX", True)
    te_indices.supply(module, "megatron-training.llava")


def unpacked_unless_thd(original: Function) -> Function:
    """Drops ``packed_seq_params`` of the format "sbhd", whose lengths say only where each row's padding starts.

    The language model is causal, so no token sees the padding after it.
    """
    if extensions.works(extensions.TE):
        return original
    return editing(original, packed_seq_params=lambda given: None if given and given.qkv_format == "sbhd" else given)
