"""Chooses the command."""

from __future__ import annotations

import os
import sys

from autopatch.cli import arguments, launch
from autopatch.engine import layout
from autopatch.engine.errors import UsageError
from autopatch.engine.process import say

_COMMANDS = ("exec", "list", "explain", "path")


def main() -> int:
    try:
        _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except UsageError as error:
        say(str(error))
        return 2
    except BrokenPipeError:  # autopatch list | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _dispatch(words: list[str]) -> None:
    flags, rest = arguments.split(words)
    command = rest.pop(0) if rest and rest[0] in _COMMANDS else "run"
    if command != "run":
        more, rest = arguments.split(rest)
        flags += more
    if command == "explain" and rest:
        more, extra = arguments.split(rest[1:])
        flags, rest = flags + more, [rest[0], *extra]
    options = arguments.options_from(flags)

    if command in ("run", "exec"):
        if rest in ([], ["--"], ["-m"], ["-c"]):
            raise UsageError('nothing to run. Try "autopatch train.py", or see "autopatch --help".')
        if command == "run":
            launch.become([sys.executable, *launch.interpreter_flags(), *rest], options, announce=True)
        launch.become(rest[1:] if rest[0] == "--" else rest, options, announce=False)
    if len(rest) != (command == "explain"):
        wanted = "the name of one rule or pack" if command == "explain" else "no arguments"
        raise UsageError(f'"autopatch {command}" takes {wanted}.')
    if command == "path":
        print(layout.SITE)
        return
    table = launch.checked_table(options)
    from autopatch.cli import show

    print(show.listing(table) if command == "list" else show.explanation(table, rest[0]))
