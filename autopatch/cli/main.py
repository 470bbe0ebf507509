"""Dispatches the command line to a subcommand, and turns errors into exit statuses."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

from autopatch.base import layout
from autopatch.base.errors import UsageError
from autopatch.base.process import say
from autopatch.cli import arguments, launch
from autopatch.table.options import Options, parse_size, split_names

_COMMANDS = ("exec", "doctor", "verify", "list", "explain", "path")


def main() -> int:
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except UsageError as error:
        say(str(error))
        return 2
    except BrokenPipeError:  # autopatch list | head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2 if {"doctor", "verify"} & set(sys.argv) else 0  # from these, 0 would mean "passed"
    except KeyboardInterrupt:
        return 130
    return status


def _dispatch(words: list[str]) -> int:
    flags, rest = arguments.split(words)
    command = rest.pop(0) if rest and rest[0] in _COMMANDS else "run"
    if command != "run":
        more, rest = arguments.split(rest)
        flags += more
    if command in ("explain", "doctor") and rest:
        length = 2 if rest[0] == "-m" else 1
        more, extra = arguments.split(rest[length:])
        flags, rest = flags + more, [*rest[:length], *extra]
    given = arguments.parse(command, flags)
    options = arguments.options_from(given)

    if command in ("run", "exec", "verify") and rest in ([], ["--"], ["-m"], ["-c"]):
        example = {"run": "", "exec": "exec -- python ", "verify": "verify "}[command]
        raise UsageError(f'nothing to run. Try "autopatch {example}train.py", or see "autopatch --help".')
    if command == "run":
        launch.exec_command([sys.executable, *launch.interpreter_flags(), *rest], options, announce=True)
    if command == "exec":
        launch.exec_command(rest[1:] if rest[0] == "--" else rest, options, announce=False)
    if command == "verify":
        return _verify(options, given, rest)
    if command == "doctor":
        return _doctor(options, given, rest)
    _show(command, options, rest)
    return 0


def _verify(options: Options, given: Namespace, words: list[str]) -> int:
    table = launch.checked_table(options)
    from autopatch.verify import command

    steps, ranks = parse_size(given.steps, "--steps", "steps"), parse_size(given.nproc_per_node, "--nproc-per-node")
    python = [sys.executable, *launch.interpreter_flags()]
    return command.run(table, python, words, steps or 3, ranks or table.cp, split_names(given.keep or ()))


def _doctor(options: Options, given: Namespace, words: list[str]) -> int:
    table = launch.checked_table(options)
    from autopatch.doctor import command

    return command.run(table, words, bool(given.json))


def _show(command: str, options: Options, words: list[str]) -> None:
    if len(words) != (command == "explain"):
        wanted = "the name of one rule or pack" if command == "explain" else "no arguments"
        raise UsageError(f'"autopatch {command}" takes {wanted}.')
    if command == "path":
        print(layout.SITE)
        return
    table = launch.checked_table(options)
    from autopatch.cli import show

    print(show.listing(table) if command == "list" else show.explanation(table, words[0]))
