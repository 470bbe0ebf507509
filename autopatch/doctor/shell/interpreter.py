"""Follows one path through a script. It starts no command, and only notes each one with its arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import dropwhile
from typing import NamedTuple

from autopatch.doctor.shell import conditions, syntax
from autopatch.doctor.shell.expansion import Scope
from autopatch.doctor.shell.syntax import Node
from autopatch.doctor.shell.text import Char, Place, ScriptError, Text, at, known, plain, unknown

_MOST_STEPS, _MOST_ROUNDS = 20_000, 256
_SHELLS = ("bash", "sh")
Status = bool | None  # None if only a run can tell whether the command succeeds


class Command(NamedTuple):
    words: list[Text]
    folder: str
    variables: dict[str, str]  # those that the script exports to it, if their values are known


class _Jump(Exception):
    """Its argument is "exit", "return", "break" or "continue"."""


class Interpreter:
    """A test that only a run can decide counts as true, unless its place is among ``false_at``."""

    def __init__(
        self,
        load: Callable[[str], list[Node]],
        environment: Mapping[str, str],
        folder: str,
        false_at: Collection[Place],
    ) -> None:
        self._load, self._false_at = load, false_at
        variables = {name: [at(Place(f"${name}", 0), value)] for name, value in environment.items()}
        self._scope = Scope({**variables, "PWD": [at(Place("$PWD", 0), folder)]}, self._output_of, False)
        self._functions: dict[str, list[Node]] = {}
        self._shadowed: list[dict[str, list[Text] | None]] = []  # by the locals of each running function
        self._output: list[Text | None] = []
        self._steps = 0
        self._exported: set[str] = set()
        self.commands: list[Command] = []
        self.undecided: list[Place] = []
        self.doubts: list[tuple[Place, str]] = []

    def run(self, file: str, arguments: Sequence[Text]) -> None:
        with self._subshell():
            self._scope.has_arguments = bool(arguments)
            self._scope.variables |= {"0": [at(Place(file, 0), os.path.abspath(file))], "@": list(arguments)}
            self._source(file)

    def _block(self, nodes: list[Node]) -> Status:
        status: Status = True
        for node in nodes:
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise ScriptError(f"{node.place}: the script has not ended after {_MOST_STEPS:,} commands.")
            status = self._node(node)
        return status

    def _node(self, node: Node) -> Status:
        blocks = node.blocks
        match node.kind:
            case "simple":
                return self._simple(node)
            case "&&" | "||":
                holds = self._holds(self._block(blocks[0]), blocks[1][0].place)
                return self._block(blocks[1]) if holds == (node.kind == "&&") else holds
            case "!":
                status = self._block(blocks[0])
                return None if status is None else not status
            case "{":
                return self._block(blocks[0])
            case "(" | "pipe":
                for block in blocks:
                    with self._subshell():
                        self._block(block)
                return None
            case "[[":
                return conditions.double(node.words, self._scope)
            case "((":
                return self._calculate(self._scope.text(node.words[0]), node.place)
            case "function":
                self._functions[node.name] = blocks[0]
            case "if":
                for condition, branch in zip(blocks[::2], blocks[1::2], strict=False):
                    if self._holds(self._block(condition), condition[0].place if condition else node.place):
                        return self._block(branch)
                return self._block(blocks[-1] if len(blocks) % 2 else [])
            case "case":
                return self._case(node)
            case _:
                self._loop(node)
        return True

    def _holds(self, status: Status, place: Place) -> bool:
        if status is None and place not in self.undecided:
            self.undecided.append(place)
        return place not in self._false_at if status is None else status

    def _case(self, node: Node) -> Status:
        word = known(self._scope.text(node.words[0]))
        for choice in node.blocks[0]:
            for pattern in map(self._scope.pattern, choice.words):
                matches = None if word is None or pattern is None else fnmatchcase(word, pattern)
                if pattern == "*" or self._holds(matches, choice.place):
                    return self._block(choice.blocks[0])
        return True

    def _loop(self, node: Node) -> None:
        for _round in self._rounds(node):
            try:
                self._block(node.blocks[-1])
            except _Jump as jump:
                if jump.args[0] == "break":
                    return
                if jump.args[0] != "continue":
                    raise

    def _rounds(self, node: Node) -> Iterator[None]:
        if node.kind == "for":
            for value in self._scope.arguments(node.words):
                self._scope.variables[node.name] = [value]
                yield
        elif node.kind == "for ((":
            self._calculate(self._scope.text(node.words[0]), node.place)
            yield
        else:
            for _ in range(_MOST_ROUNDS):
                status, before = self._block(node.blocks[0]), dict(self._scope.variables)
                if self._holds(status, node.place) != (node.kind == "while"):
                    return
                yield
                if status is None or before == self._scope.variables:  # another round would show nothing new
                    return
            self.doubts.append((node.place, f"This loop was followed for only {_MOST_ROUNDS} rounds."))

    def _calculate(self, text: Text, place: Place) -> Status:
        """Evaluates ``((...))``, which may assign to a variable."""
        expression = re.sub(r"^\s*(\w+)([+-])\2\s*$", r"\1\2=1", plain(text))
        if change := re.fullmatch(r"\s*(\w+)\s*([-+*/%]?)=(?!=)(.*)", expression):
            name, operator, expression = change.groups()
            expression = f"{name}{operator}({expression})" if operator else expression
        number = None if known(text) is None else self._scope.number(expression)
        if number is None:
            for names in re.findall(r"(\w+)\s*(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)", plain(text)):
                self._scope.forget("".join(names), place, "is known only in a run")
        elif change:
            self._scope.variables[change[1]] = [at(place, str(number))]
        return None if number is None else number != 0

    def _simple(self, node: Node) -> Status:
        words = self._scope.arguments(node.words)
        name = plain(words[0]) if words else ""
        if name in syntax.DECLARATIONS or not words:
            self._declare(name, node, words[1:])
            return True
        if name in self._functions:
            with self._call(words[1:], [assignment.name for assignment in node.assignments]):
                self._declare("", node, [])
                return self._block(self._functions[name])
            return None  # it has returned early
        return self._builtin(name, words, node.place) if name in _BUILTINS else self._start(words, node)

    def _declare(self, command: str, node: Node, words: list[Text]) -> None:
        variables, names = self._scope.variables, [assignment.name for assignment in node.assignments]
        if command in ("local", "declare", "typeset") and self._shadowed and "-g" not in map(plain, words):
            for name in [*names, *map(plain, words)]:
                self._shadowed[-1].setdefault(name, variables.get(name))
            variables.update({plain(word): [] for word in words})
        if command == "export":
            self._exported.update(names, map(plain, words))
        for assignment in node.assignments:
            self._scope.assign(assignment, node.place)
        for word in words:  # as in: export "$KEY"="$VALUE"
            cut = next((number for number, char in enumerate(word) if char.text == "="), 0)
            if cut and (key := known(word[:cut])):
                variables[key] = [word[cut + 1 :]]
            elif known(word) is None:
                self.doubts.append((node.place, f"The variables that {plain(word)} sets are not known."))
            elif command != "export" and re.fullmatch(r"-\w*[Ainlu]\w*", plain(word)):
                for name in [*names, *map(plain, words)]:
                    self._scope.forget(name, node.place, f"is declared with {plain(word)}, which is not followed here")

    def _builtin(self, name: str, words: list[Text], place: Place) -> Status:
        scope, rest = self._scope, words[1:]
        operands = [word for word in rest if not plain(word).startswith("-")]
        match name:
            case "exit" | "return" | "break" | "continue":
                raise _Jump(name)
            case "[" | "test":
                return conditions.single(rest[:-1] if name == "[" else rest)
            case "eval":
                return self._evaluate(_joined(rest, place), place)
            case "source" | ".":
                if rest and (file := self._script(rest[0], place)):
                    with self._call(rest[1:] or None, None):
                        self._source(file)
            case "let":
                return [True, *(self._calculate(word, place) for word in rest)][-1]
            case "shift":
                scope.variables["@"] = scope.variables["@"][scope.number(plain(_joined(rest, place))) or 1 :]
            case "set" if "--" in map(plain, rest):
                scope.variables["@"] = list(dropwhile(lambda word: plain(word) != "--", rest))[1:]
                scope.has_arguments = True
            case "unset":
                scope.variables.update({plain(word): [] for word in operands})
            case "read" | "mapfile" | "readarray" | "getopts" | "printf":
                self._output.append(None)
                for word in operands if name != "printf" else operands[: plain(_joined(rest[:1], place)) == "-v"]:
                    scope.forget(plain(word), place, f"is set by {name}")
                return None
            case "echo":
                is_plain = not rest or not re.fullmatch("-[neE]+", plain(rest[0]))
                self._output.append(_joined(rest, place) if is_plain else None)
            case "pwd":
                self._output.append(scope.variables["PWD"][0])
            case "cd" | "pushd" | "popd":
                scope.variables["PWD"] = [self._path("realpath", operands, place) or unknown(place, "$PWD", "is lost")]
            case "dirname" | "basename" | "realpath" | "readlink":
                self._output.append(self._path(name, operands, place))
        return name != "false"

    def _path(self, command: str, operands: list[Text], place: Place) -> Text | None:
        if len(operands) != 1 or (path := known(operands[0])) is None:
            return None
        if command in ("dirname", "basename"):
            return at(place, getattr(os.path, command)(path.rstrip("/") or path) or ".")
        path = os.path.normpath(os.path.join(self._folder(), path))
        return at(place, path) if os.path.isabs(path) else None

    def _folder(self) -> str:
        return known((self._scope.variables["PWD"] or [()])[0]) or ""

    def _start(self, words: list[Text], node: Node) -> Status:
        """Notes a command. One that starts another shell, even through srun or docker, is followed into it."""
        self._output.append(None)
        if node.document and os.path.basename(plain(words[0])) in ("sbatch", *_SHELLS):
            with self._subshell():
                self._evaluate(self._scope.text(node.document), node.place)
        from_shell = list(dropwhile(lambda word: os.path.basename(plain(word)) not in _SHELLS, words))
        rest = list(dropwhile(lambda word: plain(word).startswith("-"), from_shell[1:]))
        options = from_shell[1 : len(from_shell) - len(rest)]
        script = rest or (words if plain(words[0]).endswith(".sh") else [])
        if not script or any(plain(word).endswith(".py") for word in words[: len(words) - len(script)]):
            with self._subshell():
                self._declare("export", node, [])
                values = {name: known((self._scope.variables.get(name) or [()])[0]) for name in sorted(self._exported)}
                self.commands.append(Command(words, self._folder(), {k: text for k, text in values.items() if text}))
            return None
        with self._subshell():
            self._declare("export", node, [])
            if any(re.fullmatch(r"-\w*c", plain(option)) for option in options):
                self._scope.variables["@"] = script[2:]
                self._evaluate(script[0], node.place)
            elif file := self._script(script[0], node.place):
                self.run(file, script[1:])
        return None

    def _evaluate(self, text: Text, place: Place) -> Status:
        if len(text) == 1 and text[0].doubt and text[0].text:
            self.doubts.append((place, f"What {plain(text)} gives is run, and is not known."))
            return None
        try:
            nodes = syntax.parse(text)
        except ScriptError as error:
            self.doubts.append((place, f"The command that this line runs was not read: {error}"))
            return None
        return self._block(nodes)

    def _script(self, name: Text, place: Place) -> str | None:
        """Finds a script from the working directory or, as that may not be the launch's, from above the caller."""
        folders, path = [self._folder(), os.path.dirname(os.path.abspath(place.file))], known(name) or ""
        while folders[-1] != (parent := os.path.dirname(folders[-1])):
            folders.append(parent)
        file = next(filter(os.path.isfile, (os.path.join(folder, path) for folder in folders)), None)
        if file is None:
            self.doubts.append((place, f"{plain(name)} was not found, and so not read."))
        return file and (file if os.path.isabs(path) else os.path.relpath(file))

    def _source(self, file: str) -> None:
        variables = self._scope.variables
        outer, variables["BASH_SOURCE"] = variables.get("BASH_SOURCE", []), [at(Place(file, 0), os.path.abspath(file))]
        try:
            self._block(self._load(file))
        finally:
            self._scope.variables["BASH_SOURCE"] = outer

    def _output_of(self, nodes: list[Node]) -> Text | None:
        outer, self._output = self._output, []
        with self._subshell():
            self._block(nodes)
        lines, self._output = self._output, outer
        if not nodes or None in lines or not lines:
            return None
        return _joined([line for line in lines if line is not None], nodes[0].place, "\n")

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        scope = self._scope
        before = dict(scope.variables), scope.has_arguments, dict(self._functions), set(self._exported)
        with suppress(_Jump):
            yield
        scope.variables, scope.has_arguments, self._functions, self._exported = before

    @contextmanager
    def _call(self, arguments: list[Text] | None, local: Sequence[str] | None) -> Iterator[None]:
        """Surrounds a function, or without ``local`` a sourced file. With no ``arguments`` it sees its caller's."""
        scope = self._scope
        had_arguments, shadowed = scope.has_arguments, {name: scope.variables.get(name) for name in local or ()}
        if arguments is not None:
            shadowed["@"], scope.variables["@"], scope.has_arguments = scope.variables["@"], arguments, True
        depth = len(self._shadowed)
        self._shadowed += [] if local is None else [shadowed]
        try:
            yield
        except _Jump as jump:
            if jump.args[0] != "return":
                raise
        finally:
            del self._shadowed[depth:]
            scope.has_arguments = had_arguments
            scope.variables.update({name: value or [] for name, value in shadowed.items()})


_BUILTINS = {
    "exit", "return", "break", "continue", "[", "test", "eval", "source", ".", "let", "shift", "set", "unset", "read",
    "mapfile", "readarray", "getopts", "printf", "echo", "pwd", "cd", "pushd", "popd", "dirname", "basename",
    "realpath", "readlink", "true", "false", ":",
}  # fmt: skip


def _joined(words: Sequence[Text], place: Place, separator: str = " ") -> Text:
    return tuple(char for word in words for char in (Char(separator, place), *word))[1:]
