"""Text that remembers the line of each character, so that a flag is traced through any number of variables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Char(NamedTuple):
    """With a ``doubt``, it stands for a whole value that only a run can tell, or with no ``text``, for an unset one."""

    text: str
    place: Place
    doubt: str = ""


Text = tuple[Char, ...]


class ScriptError(Exception):
    """Says why a script cannot be read."""


def at(place: Place, string: str) -> Text:
    return tuple(Char(char, place) for char in string)


def unknown(place: Place, source: str, why: str) -> Text:
    return (Char(source, place, f"{source} {why}."),)


def plain(text: Iterable[Char]) -> str:
    return "".join(char.text for char in text)


def known(text: Text) -> str | None:
    return None if any(char.doubt and char.text for char in text) else plain(text)
