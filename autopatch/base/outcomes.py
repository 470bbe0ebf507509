"""What kernels did with each call, for the report. A rule that is in place may still leave a call to other code."""

from __future__ import annotations

from _thread import get_ident
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

from autopatch.base.compiling import at_trace_time


class LayerEntry(TypedDict):
    rule: str
    layer: str
    fused: int
    stock: dict[str, int]  # how many calls the stock code took, by reason


class FallbackEntry(TypedDict):
    operator: str
    reason: str
    calls: int


_layers: Counter[tuple[str, str, str]] = Counter()
_fallbacks: Counter[tuple[str, str]] = Counter()
_threads_in_trials: list[int] = []


@contextmanager
def trial() -> Iterator[None]:
    """For calls that are ours and not the script's. They are neither counted nor checked."""
    _threads_in_trials.append(get_ident())
    try:
        yield
    finally:
        _threads_in_trials.remove(get_ident())


def is_trial() -> bool:
    return get_ident() in _threads_in_trials


@at_trace_time
def count_layer(rule: str, layer: str, why_stock: str = "") -> None:
    if not is_trial():
        _layers[rule, layer, why_stock] += 1


@at_trace_time
def count_fallback(operator: str, reason: str) -> None:
    """An NPU operator could not take a call, and the portable code did."""
    if not is_trial():
        _fallbacks[operator, reason] += 1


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
    _layers.clear()
    _fallbacks.clear()
