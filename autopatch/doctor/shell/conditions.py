"""Decides ``[ ... ]`` and ``[[ ... ]]``. The answer is None if only a run can tell, as for any test of a file."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from autopatch.doctor.shell.expansion import Scope
from autopatch.doctor.shell.syntax import Word
from autopatch.doctor.shell.text import Text, known

_NUMERIC = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")
_Words = Sequence[str | None]


def single(arguments: Sequence[Text]) -> bool | None:
    def compare(left: str, test: str, right: str) -> bool | None:
        if test in _NUMERIC:  # anything but two numbers is an error, and so false
            are_numbers = all(re.fullmatch(r"\s*[-+]?\d+\s*", side) for side in (left, right))
            return are_numbers and bool(getattr(operator, test[1:])(int(left), int(right)))
        return (left == right) != (test == "!=") if test in ("=", "==", "!=") else None

    return _decide(list(map(known, arguments)), "-o", "-a", compare)


def double(words: Sequence[Word], scope: Scope) -> bool | None:
    def compare(left: str, test: str, right: str) -> bool | None:
        if test in _NUMERIC:
            numbers = scope.number(left), scope.number(right)
            return None if None in numbers else bool(getattr(operator, test[1:])(*numbers))
        return fnmatchcase(left, right) != (test == "!=") if test in ("=", "==", "!=") else None

    texts: list[str | None] = []
    for word in words:
        texts.append(scope.pattern(word) if texts[-1:] in (["="], ["=="], ["!="]) else known(scope.text(word)))
    return _decide(texts, "||", "&&", compare)


def _decide(words: _Words, either: str, both: str, compare: Callable[[str, str, str], bool | None]) -> bool | None:
    if "(" in words:
        return None
    for joint, decisive in ((either, True), (both, False)):
        if joint in words[1:-1]:
            cut = words.index(joint, 1)
            sides = [_decide(side, either, both, compare) for side in (words[:cut], words[cut + 1 :])]
            return decisive if decisive in sides else None if None in sides else not decisive
    match words:
        case []:
            return False
        case [str(word)]:
            return bool(word)
        case ["!", *rest]:
            answer = _decide(rest, either, both, compare)
            return None if answer is None else not answer
        case ["-z" | "-n" as test, str(word)]:
            return bool(word) == (test == "-n")
        case [str(left), str(test), str(right)]:
            return compare(left, test, right)
        case [str(first), str()] if not re.fullmatch(r"-\w", first):  # an empty variable has left a malformed test
            return False
    return None
