"""Holds a script's variables, and expands words into a command's arguments. File name patterns stay as they are."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from autopatch.doctor.shell import arithmetic
from autopatch.doctor.shell.syntax import Assignment, Node, Part, Word
from autopatch.doctor.shell.text import Char, Place, ScriptError, Text, at, known, plain, unknown

_LONGEST = 1_000_000  # characters in a word
_OF_A_RUN = re.compile(r"[?$!-]|RANDOM|SECONDS|HOSTNAME|E?UID|PPID|PIPESTATUS|BASH_REMATCH|OPT(ARG|IND)")
# Beside characters, an expansion gives these: the end of an argument, and a quote, which makes even "" an argument.
_BREAK, _QUOTE = "break", "quote"


@dataclass
class Scope:
    variables: dict[str, list[Text]]  # a string is an array of one; "@" holds the arguments
    output_of: Callable[[list[Node]], Text | None]
    has_arguments: bool  # if not, "$1" is unknown rather than empty

    def arguments(self, words: Iterable[Word]) -> list[Text]:
        """An unset variable gives no argument. Its mark goes to the argument before it, which may lack its value."""
        found: list[Text] = []
        for word in words:
            chars: list[Char] = []
            exists = False
            for item in [*self._expand(word, splits=True), _BREAK]:
                if isinstance(item, Char):
                    chars.append(item)
                    exists = exists or bool(item.text)
                elif item == _QUOTE:
                    exists = True
                else:
                    if exists:
                        found.append(tuple(chars))
                    elif found:
                        found[-1] += tuple(chars)
                    chars, exists = [], False
        return found

    def text(self, word: Word) -> Text:
        text = tuple(item for item in self._expand(word, splits=False) if isinstance(item, Char))
        if len(text) > _LONGEST:
            raise ScriptError(f"{text[0].place}: a value grows beyond {_LONGEST:,} characters.")
        return text

    def pattern(self, word: Word) -> str | None:
        """Returns a word as a pattern for ``fnmatch``, in which what was quoted matches only itself."""
        parts = [(known(self.text([part])), part.is_quoted) for part in word]
        if any(text is None for text, _ in parts):
            return None
        return "".join(re.sub(r"[*?[]", r"[\g<0>]", str(text)) if quoted else str(text) for text, quoted in parts)

    def number(self, expression: str | None) -> int | None:
        return arithmetic.evaluate(expression, self._string)

    def assign(self, assignment: Assignment, place: Place) -> None:
        name, old = assignment.name, self.variables.get(assignment.name, [])
        if assignment.is_array:
            new = (old if assignment.appends else []) + self.arguments(assignment.values)
        else:
            index = 0 if assignment.index is None else self.number(known(self.text(assignment.index)))
            if index is None or not 0 <= index <= len(old):
                return self.forget(name, place, "has an element whose index is not followed here")
            start = old[index] if assignment.appends and index < len(old) else ()
            new = [*old[:index], start + self.text(assignment.values[0]), *old[index + 1 :]]
        if sum(map(len, new)) > _LONGEST:
            raise ScriptError(f"{place}: {name} grows beyond {_LONGEST:,} characters.")
        self.variables[name] = new

    def forget(self, name: str, place: Place, why: str) -> None:
        self.variables[name] = [unknown(place, f"${name}", why)]

    def _string(self, name: str) -> str | None:
        values = self.variables.get(name)
        return known(values[0]) if values else None if _OF_A_RUN.fullmatch(name) else ""

    def _expand(self, word: Word, *, splits: bool, is_operand: bool = False) -> Iterator[Char | str]:
        for part in word:
            values = self._values(part)
            if isinstance(values, Part):  # the operand of ${name:-operand}, which has quotes of its own
                if not (splits and part.is_quoted):
                    yield from self._expand(values.operand, splits=splits, is_operand=True)
                    continue
                values = [self.text(values.operand)]
            is_list = "@" in (part.name[-1:], _index(part))
            splits_part = splits and not part.is_quoted and (part.kind != "text" or is_operand)
            if part.is_quoted and not is_list:
                yield _QUOTE
            for number, value in enumerate(values):
                if number:
                    yield _BREAK if splits and (is_list or not part.is_quoted) else Char(" ", part.source[0].place)
                if part.is_quoted and not (value and not plain(value) and is_list):
                    yield _QUOTE
                yield from (_BREAK if splits_part and char.text in (" ", "\t", "\n") else char for char in value)

    def _values(self, part: Part) -> list[Text] | Part:
        if part.kind == "text":
            return [part.source]
        if part.kind == "parameter":
            return self._parameter(part)
        if part.kind == "command":
            output = self.output_of(part.body)
            return _unknown(part, "needs a command to run") if output is None else [output]
        return _from_number(part, self.number(known(self.text(part.operand))))

    def _parameter(self, part: Part) -> list[Text] | Part:
        prefix = part.name[0] if part.name[:1] in ("#", "!") and part.name[1:] else ""
        name, operator = part.name[len(prefix) :], part.operator
        values = self._elements(name, part)
        is_certain = all(known(value) is not None for value in values)
        is_whole = name in ("@", "*") or _index(part) in ("@", "*")
        if prefix == "#" and is_certain:
            return _from_number(part, len(values) if is_whole else sum(len(plain(value)) for value in values))
        if prefix == "!" and is_whole and is_certain:
            return [at(part.source[0].place, str(number)) for number in range(len(values))]
        if prefix or not re.fullmatch(r"|:?[-=+?]|##?|%%?", operator):
            return _unknown(part, "is not worked out here")
        if operator[:1] in ("#", "%"):
            pattern = self.pattern(part.operand)
            if pattern is None or not is_certain:
                return _unknown(part, "depends on an unknown value")
            return [_trimmed(value, operator, pattern) for value in values]
        is_set = any(map(plain, values)) if operator.startswith(":") else bool(values)
        if operator.endswith("+"):
            return part if is_set else []
        if is_set:
            return values
        if operator.endswith("="):
            self.variables[name] = [self.text(part.operand)]
            return self.variables[name]
        if operator.endswith("-"):
            return part
        if operator or (name.isdigit() and not self.has_arguments):
            return _unknown(part, "is for the caller to give")
        return [(Char("", part.source[0].place, f"{plain(part.source)} is not set, and is read as empty."),)]

    def _elements(self, name: str, part: Part) -> list[Text]:
        arguments = self.variables["@"]
        if name in ("@", "*"):
            return arguments
        if name == "#":
            return _from_number(part, len(arguments) if self.has_arguments else None)
        if name.isdigit() and int(name):
            return arguments[int(name) - 1 : int(name)]
        if name not in self.variables and _OF_A_RUN.fullmatch(name):
            return _unknown(part, "is known only in a run")
        values = self.variables.get(name, [])
        if _index(part) in ("@", "*"):
            return values
        index = 0 if part.index is None else self.number(known(self.text(part.index)))
        if index is None or (index and len(values) == 1 and known(values[0]) is None):
            return _unknown(part, "depends on an unknown value")
        return values[index:][:1]


def _index(part: Part) -> str:
    return "".join(plain(piece.source) for piece in part.index or ())


def _unknown(part: Part, why: str) -> list[Text]:
    return [unknown(part.source[0].place, " ".join(plain(part.source).split()), why)]


def _from_number(part: Part, number: int | None) -> list[Text]:
    return _unknown(part, "is known only in a run") if number is None else [at(part.source[0].place, str(number))]


def _trimmed(value: Text, operator: str, pattern: str) -> Text:
    """Removes the shortest start (#) or end (%) that matches, or with a doubled operator the longest."""
    value = tuple(char for char in value if char.text)
    string, lengths = plain(value), range(len(value) + 1)
    for length in reversed(lengths) if operator[1:] else lengths:
        cut = length if operator[0] == "#" else len(value) - length
        if fnmatchcase(string[:cut] if operator[0] == "#" else string[cut:], pattern):
            return value[cut:] if operator[0] == "#" else value[:cut]
    return value
