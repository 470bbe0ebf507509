"""Checks that a rule's function accepts every call that its target accepts."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

from autopatch.doctor.findings import Level


class _Parameters:
    def __init__(self, signature: inspect.Signature) -> None:
        every = list(signature.parameters.values())
        self.has_args = any(item.kind is Parameter.VAR_POSITIONAL for item in every)
        self.has_kwargs = any(item.kind is Parameter.VAR_KEYWORD for item in every)
        self.named = {item.name: item for item in every if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)}
        self.in_order = [item.name for item in every if item.kind < Parameter.VAR_POSITIONAL]

    def is_required(self, name: str) -> bool:
        return self.named[name].default is Parameter.empty


def misfits(original: Any, patched: Any) -> list[tuple[Level, str]]:
    """Lists how the signature of ``patched`` falls short of the original's. It is empty if either is unknown."""
    try:
        theirs, ours = inspect.signature(original), inspect.signature(patched, follow_wrapped=False)
    except (TypeError, ValueError):
        return []
    return list(_misfits(_Parameters(theirs), _Parameters(ours)))


def _misfits(theirs: _Parameters, ours: _Parameters) -> Iterator[tuple[Level, str]]:
    if not theirs.named and (theirs.has_args or theirs.has_kwargs):  # (*args, **kwargs) hides the real parameters
        return
    paired = dict(zip(theirs.in_order, ours.in_order, strict=False))
    for name, parameter in theirs.named.items():
        ours_there = paired.get(name)
        if ours_there is None:
            if name not in ours.named and not ours.has_kwargs and not (name in theirs.in_order and ours.has_args):
                yield "fault", f'does not take "{name}"'
            elif name in theirs.in_order and (not ours.has_args or (name in ours.named and ours.is_required(name))):
                yield "warning", f'does not take "{name}" by position'
            elif name not in ours.named and not ours.has_kwargs and parameter.kind is not Parameter.POSITIONAL_ONLY:
                yield "warning", f'does not take "{name}" by keyword'
        elif ours_there != name and (name in ours.in_order or ours_there in theirs.in_order):
            yield "fault", f'has "{ours_there}" in the place of "{name}"'
        elif ours_there != name and name not in ("self", "cls") and parameter.kind is not Parameter.POSITIONAL_ONLY:
            yield "warning", f'calls "{name}" "{ours_there}", so it cannot be given by keyword'
        ours_name = ours_there or name
        if ours_name in ours.named and ours.is_required(ours_name) and not theirs.is_required(name):
            yield "warning", f'needs "{ours_name}", which a caller may leave out'
    for name in ours.named:
        may_be_given = theirs.has_kwargs or (theirs.has_args and name in ours.in_order)
        if ours.is_required(name) and name not in theirs.named and name not in paired.values() and not may_be_given:
            yield "fault", f'needs "{name}", which the target does not have'
    if theirs.has_kwargs and not ours.has_kwargs:
        yield "fault", "takes no further keywords"
    if theirs.has_args and not ours.has_args:
        yield "fault", "takes no further arguments"
