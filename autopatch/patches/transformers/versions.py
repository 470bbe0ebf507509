"""For releases of transformers that a pack cannot serve."""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any

from autopatch.patches import context
from autopatch.patches.arguments import Function


def refuse_to_split(original: Function) -> Function:
    @wraps(original)
    def post_init(*args: Any, **kwargs: Any) -> Any:
        if "megatron.core" in sys.modules:  # it is Megatron's model that is split, and this one only lends weights
            return original(*args, **kwargs)
        found = sys.modules["transformers"].__version__
        cause = f"--cp needs transformers 5.20 or later, and this is {found}. Upgrade it, or leave out --cp."
        raise context.refusal("context-parallel-transformers.too-old", cause)

    return post_init
