"""Lets autopatch's counters run inside code that torch.compile traces, without importing torch."""

from __future__ import annotations

from typing import TypeVar

from autopatch.base.types import Function

_F = TypeVar("_F", bound=Function)


def at_trace_time(function: _F) -> _F:
    """Makes torch.compile run a function while it traces, and take the result as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
