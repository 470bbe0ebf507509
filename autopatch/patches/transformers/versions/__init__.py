"""Handles what differs between releases of transformers. All code outside this package is written for the newest."""

from __future__ import annotations

import inspect
import sys
from functools import cache, wraps
from typing import Any

from packaging.version import Version

from autopatch.base.types import Function
from autopatch.patches import context


@cache
def is_before(*release: int) -> bool:
    """Says whether the imported transformers is older than a release, as in ``is_before(5, 1)``."""
    return Version(sys.modules["transformers"].__version__).release < release


def sdpa_cuts_mask() -> bool:
    """Says whether ``sdpa_attention_forward`` takes a mask with more columns than keys, and drops the extra ones."""
    return is_before(5)


def sdpa_obeys_causal_flag() -> bool:
    """Says whether ``sdpa_attention_forward`` passes ``is_causal=True`` on even with a mask, or for a single query."""
    return is_before(5)


def shares_kv_through_cache(layer: Any) -> bool:
    """Says whether a layer hands keys and values to another through the KV cache, as Gemma 3n's do in older releases.

    Such a layer computes something else when it gets no cache, even in training.
    """
    sharing = (part for part in layer.modules() if "is_kv_shared_layer" in vars(part))
    return any("shared_layers" in inspect.unwrap(type(part).forward).__code__.co_names for part in sharing)


def refuse_to_split(original: Function) -> Function:
    """Wraps ``post_init`` of a release that is too old for ``--cp``, so that building a model raises."""

    @wraps(original)
    def post_init(*args: Any, **kwargs: Any) -> Any:
        if "megatron.core" in sys.modules:  # it is Megatron's model that is split, and this one only lends weights
            return original(*args, **kwargs)
        found = sys.modules["transformers"].__version__
        cause = f"--cp needs transformers 4.57 or later, and this is {found}. Upgrade it, or leave out --cp."
        raise context.refusal("context-parallel-transformers.too-old", cause)

    return post_init
