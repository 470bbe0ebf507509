"""Edits or binds the arguments of a library's function, whose signature may differ between versions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from autopatch.base.types import Function


def editing(original: Function, **editors: Callable[[Any], Any]) -> Function:
    """Wraps ``original`` so that each named argument first goes through its editor.

    The argument may be positional, a keyword or left at its default. Names that ``original`` lacks are ignored.
    """
    edits = [
        (name, position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else None, parameter.default)
        for position, (name, parameter) in enumerate(inspect.signature(original).parameters.items())
        if name in editors
    ]

    @wraps(original)
    def edited(*args: Any, **kwargs: Any) -> Any:
        for name, position, default in edits:
            edit = editors[name]
            if position is not None and position < len(args):
                args = (*args[:position], edit(args[position]), *args[position + 1 :])
            elif name in kwargs:
                kwargs[name] = edit(kwargs[name])
            elif default is not inspect.Parameter.empty and (value := edit(default)) is not default:
                kwargs[name] = value
        return original(*args, **kwargs)

    return edited


def with_known_keywords(function: Function, **keywords: Any) -> Function:
    """Returns ``function`` with the keywords bound, leaving out those that its signature lacks."""
    known = inspect.signature(function).parameters
    return partial(function, **{name: value for name, value in keywords.items() if name in known})
