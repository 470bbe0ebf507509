"""Lets ``CUDA_VISIBLE_DEVICES`` choose the NPUs."""

from __future__ import annotations

import os
from functools import wraps
from types import ModuleType
from typing import Any

from autopatch.patches import context

_CUDA, _ASCEND = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
# The value that we gave to Ascend's variable. A child process can tell by this that the user did not set it.
_OURS = "_AUTOPATCH_CARDS"


def follow_cuda_variable(_module: ModuleType) -> None:
    """Runs before torch_npu asks for a card. A script may still set the variable after that, as it may for CUDA."""
    _choose(os.environ.get(_CUDA))
    for name in ("putenv", "unsetenv"):  # os.environ calls these
        context.assign(os, name, _noticing(getattr(os, name)))


def _noticing(change: Any) -> Any:
    @wraps(change)
    def change_and_choose(name: Any, *value: Any) -> None:
        change(name, *value)
        if os.fsdecode(name) == _CUDA:
            _choose(os.fsdecode(value[0]) if value else None)

    return change_and_choose


def _choose(listed: str | None) -> None:
    if _ASCEND in os.environ and os.environ[_ASCEND] != os.environ.get(_OURS):
        return
    if listed is None:
        for name in (_ASCEND, _OURS):
            os.environ.pop(name, None)
        return
    cards = _cards(listed)
    if cards != sorted(cards):
        context.warn(
            f'Ascend numbers cards in ascending order, so with {_CUDA}={listed}, "cuda:0" is card {min(cards)}.'
        )
    os.environ[_ASCEND] = os.environ[_OURS] = ",".join(map(str, sorted(cards)))


def _cards(listed: str) -> list[int]:
    """As for CUDA, the list ends at the first entry that is no card, such as -1."""
    cards: list[int] = []
    for entry in map(str.strip, listed.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            context.warn(f"{_CUDA} names a GPU by its UUID, which is no NPU. Choose cards with {_ASCEND}.")
        if not entry.isdecimal() or int(entry) in cards:
            break
        cards.append(int(entry))
    return cards
