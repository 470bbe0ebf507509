"""Stores keys in the static KV cache already rotated. Megatron rotates the whole cache again for every token."""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches import context

_RULE = "kernels-megatron.rotate-once"


def rotate_once(original: Function) -> Function:
    def storing_rotated(
        self: Any, inference_context: Any, query: Tensor, key: Tensor, value: Tensor, rotary_pos_emb: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        start = inference_context.sequence_len_offset
        key = _rotated(self, key, rotary_pos_emb[1][start : start + len(key)])
        query, key, value, (for_query, _), *rest = original(
            self, inference_context, query, key, value, rotary_pos_emb, *args, **kwargs
        )
        return (query, key, value, (for_query, None), *rest)

    patched_and_original = partial(_new_keys, storing_rotated), partial(_new_keys, original)

    @wraps(original)
    def adjust(
        self: Any, inference_context: Any, query: Tensor, key: Tensor, value: Tensor, rotary_pos_emb: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        args = self, inference_context, query, key, value, rotary_pos_emb, *args
        if not _applies(self, inference_context, rotary_pos_emb):
            return original(*args, **kwargs)
        # No fallback: the original would rotate the cached keys a second time.
        context.passes_check(_RULE, *patched_and_original, args, kwargs, can_fall_back=False)
        return storing_rotated(*args, **kwargs)

    return adjust


def _rotated(module: Any, key: Tensor, angles: Tensor) -> Tensor:
    from megatron.core.transformer import attention

    return attention.apply_rotary_pos_emb(  # type: ignore[no-any-return]
        key,
        angles,
        config=module.config,
        mscale=attention._yarn_get_concentration_factor_from_config(module.config),
        cp_group=module.pg_collection.cp,
    )


def _new_keys(adjust: Function, module: Any, inference_context: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Returns the new tokens' keys as attention gets them, for ``--check`` to compare."""
    # The patch and the original store different keys by design, so each writes to a copy that is not compared.
    caches = inference_context.key_value_memory_dict
    caches.update({layer: tuple(part.clone() for part in parts) for layer, parts in caches.items()})
    _, key, _, (_, angles), *_ = adjust(module, inference_context, *args, **kwargs)
    return (key if angles is None else _rotated(module, key, angles))[inference_context.sequence_len_offset :]


def _applies(module: Any, inference_context: Any, rotary_pos_emb: Any) -> bool:
    return (
        inference_context is not None
        and inference_context.is_static_batching()
        and rotary_pos_emb is not None
        and not module.config.flash_decode  # it rotates before storing by itself
        # With multimodal positions the table is rebuilt from each call's own tokens.
        and not getattr(module.config, "mrope_section", None)
    )
