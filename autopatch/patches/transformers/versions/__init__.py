"""Handles what differs between releases of transformers. All code outside this package is written for the newest."""

from __future__ import annotations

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
