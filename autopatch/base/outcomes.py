"""Counts, for the report, the calls that fused kernels took and those that fell back to other code, with the reason."""

from __future__ import annotations

from _thread import get_ident
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import TypedDict

from autopatch.base.compiling import at_trace_time


class LayerEntry(TypedDict):
    rule: str
    layer: str
    fused: int
    stock: dict[str, int]  # how many calls the library's own code took, by reason


class FallbackEntry(TypedDict):
    operator: str
    reason: str
    calls: int


class WholePart(TypedDict):
    part: str  # the modules' class
    modules: list[str]
    why: str
    flops: float  # the shares of its own code, without its children
    bytes: float


class WholeEntry(TypedDict):
    """What context parallelism runs on whole sequences in one model. ``parallel.work`` measures it."""

    rule: str
    model: str
    tokens: int  # the sequence length at which it was measured
    share: float  # the larger of the next two
    flops: float
    bytes: float
    parts: list[WholePart]


_whole: dict[tuple[str, str], WholeEntry] = {}
_layers: Counter[tuple[str, str, str]] = Counter()
_fallbacks: Counter[tuple[str, str]] = Counter()
_threads_in_trials: list[int] = []


@contextmanager
def trial() -> Iterator[None]:
    """Marks this thread's calls as autopatch's own test calls, which are neither counted nor seen by ``--check``."""
    _threads_in_trials.append(get_ident())
    try:
        yield
    finally:
        _threads_in_trials.remove(get_ident())


def is_trial() -> bool:
    return get_ident() in _threads_in_trials


@at_trace_time
def count_layer(rule: str, layer: str, why_stock: str = "") -> None:
    """Counts one call of a layer: as fused, or with ``why_stock`` as left to the library's own code."""
    if not is_trial():
        _layers[rule, layer, why_stock] += 1


@at_trace_time
def count_fallback(operator: str, reason: str) -> None:
    """Counts a call that an NPU operator could not take, and that ran in plain PyTorch instead."""
    if not is_trial():
        _fallbacks[operator, reason] += 1


def record_whole(entry: WholeEntry) -> None:
    """Keeps a measurement for the report, in place of an earlier one of the same model."""
    _whole[entry["rule"], entry["model"]] = entry


def whole() -> list[WholeEntry]:
    return deepcopy(list(_whole.values()))


def layers() -> list[LayerEntry]:
    entries: dict[tuple[str, str], LayerEntry] = {}
    for (rule, layer, why_stock), calls in sorted(_layers.copy().items()):
        entry = entries.setdefault((rule, layer), {"rule": rule, "layer": layer, "fused": 0, "stock": {}})
        if why_stock:
            entry["stock"][why_stock] = calls
        else:
            entry["fused"] = calls
    return list(entries.values())


def fallbacks() -> list[FallbackEntry]:
    counted = sorted(_fallbacks.copy().items())
    return [{"operator": operator, "reason": reason, "calls": calls} for (operator, reason), calls in counted]


def forget() -> None:
    _whole.clear()
    _layers.clear()
    _fallbacks.clear()
