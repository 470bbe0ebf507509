"""Finds the Python programs that a script starts, with their arguments, on each path that a run might take."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from autopatch.doctor.shell import syntax
from autopatch.doctor.shell.interpreter import Command, Interpreter
from autopatch.doctor.shell.text import Char, Place, ScriptError, Text, at, known, plain

_MOST_PATHS, _LARGEST = 64, 2**20
_STARTS_PYTHON = re.compile(r"python[\d.]*|torchrun|msrun|deepspeed|accelerate|autopatch|ft_launcher|uv")
_LAUNCHER_MODULES = ("autopatch", "torch.distributed.run", "torch.distributed.launch")


class Argument(NamedTuple):
    text: str  # a part that is not known is there as the script wrote it, such as "$1"
    place: Place
    is_known: bool
    doubts: tuple[tuple[Place, str], ...]  # the unknown parts, and the unset variables in it or just after it


@dataclass(frozen=True)
class Launch:
    launcher: tuple[Argument, ...]  # all that precedes the program, such as torchrun and its options
    program: Argument
    arguments: tuple[Argument, ...]
    folder: str  # the working directory, or "" if it is not known
    variables: dict[str, str] = field(compare=False)  # those that the script exports to it

    def words(self) -> list[str]:
        return [argument.text for argument in self.arguments]

    def ranks(self) -> int | None:
        """Returns the number of ranks on all nodes, if the launcher's options give it."""
        line = " ".join(argument.text for argument in self.launcher).replace("_", "-")
        found = [re.search(rf"--{name}[ =](\S+)", line) for name in ("(?:nproc-per-node|worker-num)", "nnodes")]
        each, nodes = (match[1] if match else "1" for match in found)
        return int(each) * int(nodes) if each.isdecimal() and nodes.isdecimal() else None


@dataclass
class Script:
    launches: list[Launch] = field(default_factory=list)  # the first is on the path with the fewest false tests
    doubts: list[tuple[Place, str]] = field(default_factory=list)  # what was not read or followed
    mistakes: list[tuple[Place, str]] = field(default_factory=list)  # what bash will not take as it was meant


def is_shell_script(file: str) -> bool:
    if file.endswith((".sh", ".bash", ".slurm", ".sbatch")):
        return True
    try:
        with open(file, "rb") as stream:
            return bool(re.match(rb"(\xef\xbb\xbf)?#!.*\b(ba|da|k|z)?sh\b", stream.readline(200)))
    except OSError:
        return False


def read(
    file: str, arguments: Sequence[str] = (), environment: Mapping[str, str] | None = None, folder: str | None = None
) -> Script:
    """Reads a script as if it were started in ``folder`` with these variables, which by default are this process's.

    Raises ScriptError if bash would not parse it.
    """
    script = Script()
    load = cache(lambda name: syntax.parse(_source(name, script)))
    paths: list[tuple[Place, ...]] = [()]  # each is the undecided tests that it takes as false
    for false_at in paths:
        shell = Interpreter(load, os.environ if environment is None else environment, folder or os.getcwd(), false_at)
        try:
            shell.run(file, [at(Place(f"${number}", 0), word) for number, word in enumerate(arguments, 1)])
        except RecursionError:
            raise ScriptError(f"{file}: it nests too deeply, or calls itself without end.") from None
        script.doubts += shell.doubts
        for command in shell.commands:
            words = command.words
            if plain(words[0]).startswith("--"):
                problem = f"{plain(words[0])} is run as a command, as the line above does not end in a backslash."
                script.mistakes.append((words[0][0].place, problem))
            elif launch := _launch([_argument(word, Place(file, 1)) for word in words], command):
                script.launches.append(launch)
        later = shell.undecided[shell.undecided.index(false_at[-1]) + 1 :] if false_at else shell.undecided
        for place in later:
            if len(paths) < _MOST_PATHS:
                paths.append((*false_at, place))
            elif not any(place in path for path in paths):
                script.doubts.append((place, "Only a run can decide this test, and one side of it was not followed."))
    return Script(list(dict.fromkeys(script.launches)), sorted(set(script.doubts)), sorted(set(script.mistakes)))


def _source(file: str, script: Script) -> Text:
    try:
        with Path(file).open("rb") as stream:
            data = stream.read(_LARGEST + 1)
        encoding = json.detect_encoding(data)
        string = data.decode(encoding, "replace")
    except OSError as error:
        raise ScriptError(f"{file}: {error.strerror}.") from None
    if len(data) > _LARGEST or "\0" in string:
        raise ScriptError(f"{file}: it is not text, or is larger than 1 MiB.")
    if encoding != "utf-8" or "\r" in string:
        cause = "Windows line endings" if encoding == "utf-8" else "a byte order mark, or is not UTF-8"
        problem = f"The file has {cause}, which bash misreads. Save it as plain UTF-8 with LF line endings."
        script.mistakes.append((Place(file, 1), problem))
    lines = enumerate(re.split(r"\r\n?|\n", string), 1)
    return tuple(char for number, line in lines for char in at(Place(file, number), line + "\n"))


def _argument(word: Text, fallback: Place) -> Argument:
    doubts = tuple((char.place, char.doubt) for char in word if char.doubt)
    return Argument(plain(word), _first_place(word, fallback), known(word) is not None, doubts)


def _first_place(chars: Iterable[Char], fallback: Place) -> Place:
    return next((char.place for char in chars if char.text), fallback)


def _launch(words: list[Argument], command: Command) -> Launch | None:
    is_python, has_file = False, any(word.text.endswith(".py") for word in words)
    for number, word in enumerate(words):
        before = words[number - 1].text if number else ""
        is_module = before == "-m" and word.text not in _LAUNCHER_MODULES
        is_computed = not (word.is_known or has_file or before.startswith("--") or word.text.startswith("-"))
        is_file = word.text.endswith(".py") and not word.text.startswith("-")
        if (is_file and not number) or (is_python and (is_file or is_module or is_computed)):
            return Launch(tuple(words[:number]), word, tuple(words[number + 1 :]), command.folder, command.variables)
        is_python = is_python or not (number or word.is_known) or bool(_STARTS_PYTHON.fullmatch(Path(word.text).name))
    return None
