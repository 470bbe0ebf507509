"""What differs between releases of transformers. All code outside this package is written for the newest."""

from __future__ import annotations

import sys
from functools import cache, wraps
from typing import Any

from packaging.version import Version

from autopatch.base.types import Function
from autopatch.patches import context


@cache
def is_before(*release: int) -> bool:
    return Version(sys.modules["transformers"].__version__).release < release


def sdpa_cuts_mask() -> bool:
    """Whether ``sdpa_attention_forward`` takes a mask with more keys than there are, and drops the rest."""
    return is_before(5)


def sdpa_obeys_causal_flag() -> bool:
    """Whether it passes ``is_causal=True`` on to torch even beside a mask, or for a single query."""
    return is_before(5)


def refuse_to_split(original: Function) -> Function:
    @wraps(original)
    def post_init(*args: Any, **kwargs: Any) -> Any:
        if "megatron.core" in sys.modules:  # it is Megatron's model that is split, and this one only lends weights
            return original(*args, **kwargs)
        found = sys.modules["transformers"].__version__
        cause = f"--cp needs transformers 4.57 or later, and this is {found}. Upgrade it, or leave out --cp."
        raise context.refusal("context-parallel-transformers.too-old", cause)

    return post_init
