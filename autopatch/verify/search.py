"""Finds the rules at fault by halving."""

from __future__ import annotations

from collections.abc import Callable


def culprits(suspects: list[str], agrees: Callable[[tuple[str, ...]], bool]) -> list[str]:
    """Those without which the rest agree. It is known that none agree, and that all do not.

    Of rules that are wrong only together, the later is named.
    """
    found, rest = [], list(suspects)
    good = 0  # so many of the first are known to agree
    while True:
        bad = len(rest)
        while bad - good > 1:
            middle = (good + bad + 1) // 2
            good, bad = (middle, bad) if agrees(tuple(rest[:middle])) else (good, middle)
        found.append(rest.pop(good))
        if good == len(rest) or agrees(tuple(rest)):
            return found
