"""Finds the rules that change a script's results, by bisection."""

from __future__ import annotations

from collections.abc import Callable


def culprits(suspects: list[str], agrees: Callable[[tuple[str, ...]], bool]) -> list[str]:
    """Returns the suspects that must be turned off for the run to match the baseline.

    ``agrees(on)`` runs the script with only the suspects in ``on``, and says whether it matches. The caller has already
    seen that it matches with no suspect on, and differs with all of them on. Of rules that are wrong only in
    combination, the later is returned.
    """
    found, rest = [], list(suspects)
    good = 0  # the run is known to match with rest[:good] on
    while True:
        bad = len(rest)
        while bad - good > 1:
            middle = (good + bad + 1) // 2
            good, bad = (middle, bad) if agrees(tuple(rest[:middle])) else (good, middle)
        found.append(rest.pop(good))
        if good == len(rest) or agrees(tuple(rest)):
            return found
