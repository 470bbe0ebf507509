"""Makes transformers accept ``attn_implementation="flash_attention_2"`` and its relatives without a GPU.

This loads with transformers' utilities, perhaps before torch, so it imports no kernel.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from autopatch.base.compiling import at_trace_time
from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import callers

FLASH_2 = "flash_attention_2"
_PACKAGES = (FLASH_2, "flash_attention_3", "flash_attention_4")
_HUB_BUILDS = re.compile(r"kernels-community/(vllm-|aiter-)?flash-attn[234]?(@[^:]+)?")
_MODEL_LIST = "_compatible_flash_implementations"


def is_flash(name: object) -> bool:
    return isinstance(name, str) and (name in _PACKAGES or bool(_HUB_BUILDS.fullmatch(name)))


def available(original: Function) -> Function:
    """Tells transformers, remote model code and the script that flash-attn is there. Other libraries hear the truth."""
    called_by_script = callers.script_test()

    @at_trace_time
    def is_served() -> bool:
        is_told = callers.calling_module().partition(".")[0] in ("transformers", "transformers_modules")
        return (is_told or called_by_script()) and not context.why_off("device-flash-attn.flash-attn-2")

    @wraps(original)
    def is_available(*args: Any, **kwargs: Any) -> bool:
        return is_served() or bool(original(*args, **kwargs))

    return is_available


def accepted(original: Function) -> Function:
    """Has a model check every build of flash-attn as it checks version 2, which is the one that is said to be there."""

    @wraps(original)
    def check(self: Any, attn_implementation: Any, is_init_check: bool = False, *args: Any, **kwargs: Any) -> Any:
        compatible = getattr(self, _MODEL_LIST, None) or [FLASH_2]
        if not (is_flash(attn_implementation) and any(map(is_flash, compatible))):
            return original(self, attn_implementation, is_init_check, *args, **kwargs)
        with _taking_any_build(self):
            chosen = original(self, FLASH_2, True, *args, **kwargs)  # after __init__ it would insist on a GPU
        if chosen == FLASH_2 and attn_implementation not in _PACKAGES:
            _register(attn_implementation)
        return attn_implementation if chosen == FLASH_2 else chosen

    return check


def _register(build: str) -> None:
    """Gives a build from the Hub the attention function and the mask of version 2, as loading it would."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
        context.assign_entry(type(table)._global_mapping, build, table[FLASH_2])


@contextmanager
def _taking_any_build(model: Any) -> Iterator[None]:
    """Hides a model's list of the builds that have attention sinks or unequal head sizes, since our kernel has both."""
    vars(model)[_MODEL_LIST] = None
    try:
        yield
    finally:
        del vars(model)[_MODEL_LIST]


def not_by_default(original: Function) -> Function:
    """Keeps a model from choosing flash-attn for itself, which ModernBERT tries in transformers 4."""

    @wraps(original)
    def can_dispatch(*args: Any, **kwargs: Any) -> Any:
        if callers.calling_module().startswith("transformers.models."):
            raise ImportError("flash-attn is served only where the script asks for it")
        return original(*args, **kwargs)

    return can_dispatch


def on_any_device(original: Function) -> Function:
    @wraps(original)
    def enable(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "check_device_map": False})

    return enable


def without_stand_ins(original: Function) -> Function:
    @wraps(original)
    def get_imports(*args: Any, **kwargs: Any) -> list[str]:
        return [name for name in original(*args, **kwargs) if name not in context.STOOD_IN_FOR]

    return get_imports
