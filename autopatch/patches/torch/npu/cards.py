"""Lets ``CUDA_VISIBLE_DEVICES`` choose the NPUs."""

from __future__ import annotations

import os
from functools import wraps
from itertools import takewhile
from types import ModuleType
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch.names import visible_devices

_CUDA, _ASCEND = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
# Holds the value that autopatch gave to Ascend's variable, so that a child process can tell it from the user's.
_LAST_SET = "_AUTOPATCH_CARDS"


def follow_cuda_variable(_module: ModuleType) -> None:
    """Copies ``CUDA_VISIBLE_DEVICES`` to Ascend's variable, now and whenever the script changes it."""
    _set_visible_npus(os.environ.get(_CUDA))
    for name in ("putenv", "unsetenv"):  # os.environ calls these
        context.assign(os, name, _watching(getattr(os, name)))


def _watching(change: Function) -> Function:
    @wraps(change)
    def change_and_choose(name: Any, *value: Any) -> None:
        change(name, *value)
        if os.fsdecode(name) == _CUDA:
            _set_visible_npus(os.fsdecode(value[0]) if value else None)

    return change_and_choose


def _set_visible_npus(listed: str | None) -> None:
    if _ASCEND in os.environ and os.environ[_ASCEND] != os.environ.get(_LAST_SET):
        return
    if listed is None:
        for name in (_ASCEND, _LAST_SET):
            os.environ.pop(name, None)
        return
    cards = _parse_indices(listed)
    if cards != sorted(cards):
        context.warn(
            f'Ascend numbers cards in ascending order, so with {_CUDA}={listed}, "cuda:0" is card {min(cards)}.'
        )
    os.environ[_ASCEND] = os.environ[_LAST_SET] = ",".join(map(str, sorted(cards)))


def _parse_indices(listed: str) -> list[int]:
    entries = visible_devices(listed)
    if not all(map(str.isdecimal, entries)):
        context.warn(f"{_CUDA} names a GPU by its UUID, which is no NPU. Choose cards with {_ASCEND}.")
    return list(map(int, takewhile(str.isdecimal, entries)))
