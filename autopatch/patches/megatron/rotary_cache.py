"""Stores keys in the static cache already rotated. Megatron rotates the whole cache again for every token."""

from __future__ import annotations

from functools import wraps
from typing import Any

from torch import Tensor

from autopatch.patches.arguments import Function


def rotate_once(original: Function) -> Function:
    @wraps(original)
    def adjust(
        self: Any, inference_context: Any, query: Tensor, key: Tensor, value: Tensor, rotary_pos_emb: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        if not _applies(self, inference_context, rotary_pos_emb):
            return original(self, inference_context, query, key, value, rotary_pos_emb, *args, **kwargs)
        from megatron.core.transformer import attention

        start = inference_context.sequence_len_offset
        key = attention.apply_rotary_pos_emb(
            key,
            rotary_pos_emb[1][start : start + len(key)],
            config=self.config,
            mscale=attention._yarn_get_concentration_factor_from_config(self.config),
            cp_group=self.pg_collection.cp,
        )
        query, key, value, (for_query, _), *rest = original(
            self, inference_context, query, key, value, rotary_pos_emb, *args, **kwargs
        )
        return (query, key, value, (for_query, None), *rest)

    return adjust


def _applies(module: Any, inference_context: Any, rotary_pos_emb: Any) -> bool:
    return (
        inference_context is not None
        and inference_context.is_static_batching()
        and rotary_pos_emb is not None
        and not module.config.flash_decode  # it rotates before storing by itself
        # With multimodal positions the table is rebuilt from each call's own tokens.
        and not getattr(module.config, "mrope_section", None)
    )
