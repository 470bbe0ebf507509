"""What Megatron compiles as it starts."""

from __future__ import annotations

from autopatch.patches.arguments import Function


def uncompiled(function: Function) -> Function:
    return function
