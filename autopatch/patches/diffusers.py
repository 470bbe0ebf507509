"""Lets a diffusers script turn xformers on. The model keeps its SDPA attention, which computes the same."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import callers


def available_to_script(original: Function) -> Function:
    called_by_script = callers.script_test()

    @wraps(original)
    def is_available() -> bool:
        return called_by_script() and not context.why_off("device-attention.xformers")

    return is_available


def keep_processor(self: Any, *args: Any, **kwargs: Any) -> None:
    """Leaves an attention layer's processor as it is."""
