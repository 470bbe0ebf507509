"""Runs a streamed dataset's function with the CPU as the default device. It is called later, as the dataset is read."""

from __future__ import annotations

import inspect
from functools import partial

from autopatch.base.types import Function
from autopatch.patches.arguments import editing
from autopatch.patches.on_cpu import call_on_cpu


def function_on_cpu(original: Function) -> Function:
    def edit(function: Function | None) -> Function | None:
        # A partial can be pickled for a loader's workers wherever the function can.
        return function if function is None or inspect.iscoroutinefunction(function) else partial(call_on_cpu, function)

    return editing(original, function=edit)
