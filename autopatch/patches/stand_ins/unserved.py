"""Placeholders for the parts of a package that its stand-in does not serve.

A program may import them and never use them, so only a use is an error. A probe is told that they are absent.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from autopatch.patches import context
from autopatch.patches.stand_ins import probes


def placeholder(rule: str, module: str, name: str, cure: str) -> type:
    """Returns a class that raises when it is called, but can be subclassed and given to ``isinstance``."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise context.refusal(rule, f"autopatch's stand-in does not serve {module}.{name}. {cure}")

    return type(name, (), {"__new__": refuse, "apply": staticmethod(refuse), "__module__": module})


def names(rule: str, module: str, cure: str, is_known: Callable[[str], bool]) -> Callable[[str], type]:
    """Returns a module's ``__getattr__``, which gives a placeholder for each name that the real module has."""
    make = cache(placeholder)

    def __getattr__(name: str) -> type:
        if not is_known(name) or probes.prober() is not None:
            raise AttributeError(f"autopatch's stand-in for {module} has no attribute {name!r}")
        return make(rule, module, name, cure)

    return __getattr__


def whole_module(rule: str, module: str, cure: str) -> Callable[[str], type]:
    """Returns the ``__getattr__`` of a module of which nothing is served. If this import is a probe, it fails."""
    if probes.prober() is not None:
        raise ModuleNotFoundError(f"No module named {module!r}", name=module)
    return names(rule, module, cure, lambda name: not name.startswith("__"))
