"""A fake of CANN, Ascend's driver and operator library, over which the real torch_npu runs without a card.

``native/`` is the library that torch_npu loads. When torch_npu starts a card, that library imports ``values``, which
computes on the CPU what each operator's empty launch leaves out. docs/fake-npu.md says what this shows.
"""

from __future__ import annotations

import ctypes
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

# The calls of each operator since the process began, without those that one operator makes of another.
operators: Counter[str] = Counter()


def is_running() -> bool:
    """Whether this process was started over the fake."""
    return "_FAKE_CANN_LIBRARY" in os.environ


@cache
def library() -> ctypes.PyDLL:
    return ctypes.PyDLL(os.environ["_FAKE_CANN_LIBRARY"])


def has_started() -> bool:
    """Whether this process has started a card."""
    return bool(library().fake_cann_has_started())


@dataclass
class Counts:
    syncs: int = 0  # times that the host waited for a stream, an event or the device
    launches: int = 0  # kernels and collectives
    operators: Counter[str] = field(default_factory=Counter)


@contextmanager
def counting() -> Iterator[Counts]:
    """Counts what all threads ask of the card inside the block. The result is filled in when the block ends."""
    native, counts, before = library(), Counts(), operators.copy()
    syncs, launches = native.fake_cann_syncs(), native.fake_cann_launches()
    yield counts
    counts.syncs, counts.launches = native.fake_cann_syncs() - syncs, native.fake_cann_launches() - launches
    counts.operators = operators - before
