"""Holds a program's arguments as flags with values, for a translation to read and change."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")
_SIGNS_OF_LLM = {
    "--first-k-dense-replace", "--norm-topk-prob", "--seq-aux", "--no-shared-storage", "--handler-name",
    "--model-type-hf",
}  # fmt: skip


class Refused(Exception):
    """Says why a flag cannot be honoured on this command line."""


class CommandLine:
    """As in argparse, the last of several equal flags counts. Megatron's parser accepts no abbreviations."""

    def __init__(self, words: Iterable[str]) -> None:
        self._items: list[list[str]] = [[]]  # the first holds what precedes every flag
        self.attributes: dict[str, Any] = {}  # to set on the parsed arguments
        self.features: dict[str, Any] = {}  # what Megatron has no flag for, and patches/megatron/mindspeed builds
        self.warning = ""  # how the translation in progress differs from MindSpeed on this line
        for word in words:
            if word.startswith("--") and " " not in word.partition("=")[0]:
                self._items.append([word])
            else:
                self._items[-1].append(word)
        self._given = set(self.flags())
        self._had_llm_spec = " ".join(self.values("--spec") or ()).startswith("mindspeed_llm.")

    def words(self, without: Iterable[str] = ()) -> list[str]:
        left_out = set(without)
        return [word for item in self._items if item and _name(item) not in left_out for word in item]

    def flags(self) -> list[str]:
        return list(dict.fromkeys(_name(item) for item in self._items[1:]))

    def __contains__(self, flag: str) -> bool:
        return self.values(flag) is not None

    def values(self, flag: str) -> list[str] | None:
        """Returns the words that follow a flag, or None if the flag is absent."""
        for item in reversed(self._items[1:]):
            if _name(item) == flag:
                return item[0].split("=", 1)[1:] + item[1:]
        return None

    def get(self, flag: str, kind: Callable[[str], _T], default: _T | None = None) -> _T:
        """Returns a flag's one value. Without a ``default``, the translation that asks for it needs the flag."""
        if (values := self.values(flag)) is None:
            if default is None:
                raise Refused(f"It needs {flag}.")
            return default
        try:
            (value,) = values
            return kind(value)
        except ValueError:
            raise Refused(f"It needs {flag}, whose value {' '.join(values)!r} cannot be read.") from None

    def has(self, flag: str, value: str) -> bool:
        return self.values(flag) == [value]

    def positive(self, flag: str, default: int | None = None) -> int:
        if (value := self.get(flag, int, default)) <= 0:
            raise Refused(f"It needs {flag} to be above 0.")
        return value

    def size(self, kind: str) -> int:
        """Returns the "tensor", "pipeline", "expert" or "context" parallel size."""
        return self.positive("--context-parallel-size" if kind == "context" else f"--{kind}-model-parallel-size", 1)

    def put(self, flag: str, *values: object) -> None:
        self.drop(flag)
        self._items.append([flag, *map(str, values)])

    def drop(self, *flags: str) -> None:
        self._items[1:] = [item for item in self._items[1:] if _name(item) not in flags]

    def is_for_llm(self) -> bool:
        """Says whether this is written for MindSpeed-LLM, which gives a few flags another meaning than MindSpeed."""
        return bool(_SIGNS_OF_LLM & self._given) or self._had_llm_spec


def _name(item: list[str]) -> str:
    return item[0].partition("=")[0]
