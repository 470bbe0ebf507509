"""Reads autopatch's settings for Megatron."""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context

NAMES = ("recompute_norm", "recompute_norm_num_layers", "noop_layers", "stock_expert_linears")


def value(name: str, config: Any) -> Any:
    """Returns a setting from ``--set``, else the config, else ``megatron.training``'s arguments, else its default."""
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    sources = (context.chosen_setting(name), getattr(config, name, None), getattr(arguments, name, None))
    return next((found for found in sources if found is not None), context.setting(name))


def switch(name: str, config: Any, rule: str) -> bool:
    """Returns a setting that must be a bool, and raises in the name of ``rule`` if it is not."""
    found = value(name, config)
    if found not in (True, False):  # the text "false" would count as true
        raise context.refusal(rule, f"{name} must be True or False, not {found!r}.")
    return bool(found)


def as_keywords(original: Function) -> Function:
    """Lets a config's constructor take these settings as keywords."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        fields = self.__dataclass_fields__
        ours = {name: kwargs.pop(name) for name in NAMES if name in kwargs and name not in fields}
        original(self, *args, **kwargs)
        vars(self).update(ours)

    return __init__
