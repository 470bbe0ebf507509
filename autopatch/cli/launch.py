"""Runs a script or a command by setting the environment and calling ``exec``.

The new program is then patched through sitecustomize, and signals and the exit status need no forwarding.
"""

from __future__ import annotations

import os
import re
import signal
import sys
from typing import TYPE_CHECKING, NoReturn

from autopatch._gate import MAIN_VARIABLE
from autopatch.base import process
from autopatch.base.errors import UsageError
from autopatch.hardware import devices, ranks
from autopatch.runtime import boot
from autopatch.table.options import Options, switched_off

if TYPE_CHECKING:
    from autopatch.table.table import Table


def checked_table(options: Options) -> Table:
    """Builds the rule table from ``options`` and the environment, which validates both."""
    if lack := boot.missing_dependencies():
        raise UsageError(f"cannot start: {lack}.")
    from autopatch.table.table import Table

    return Table(options.over(Options.from_environment()))


def exec_command(command: list[str], options: Options, *, announce: bool) -> NoReturn:
    """Replaces this process with ``command``. ``announce`` checks the world size and prints the start-up line."""
    if not switched_off():
        table = checked_table(options)
        if announce and not process.is_launcher(command):
            ranks.check(table.cp, process.world_size(), sys.argv[1:])
        _prepare(table, announce)
    # Python ignores these, and an ignored signal stays ignored across exec.
    for name in ("SIGPIPE", "SIGXFSZ"):
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        process.say(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}.")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as a shell does


def _prepare(table: Table, announce: bool) -> None:
    from autopatch.runtime import job
    from autopatch.runtime.messages import Messages

    choice = devices.Choice(table.options.device or "auto")
    choice.check()
    if table.options.report and os.path.isdir(table.options.report):
        raise UsageError(f"{table.options.report} is a folder. --report takes the name of a file.")
    os.environ.update(boot.checked_environment(table), PYTHONPATH=boot.python_path())
    # A run started from inside another is a run of its own, with its own report.
    os.environ[MAIN_VARIABLE] = str(os.getpid())
    os.environ.pop(process.OWNER_VARIABLE, None)
    if not announce:  # the command may be a shell script, whose Python processes have no other parent in common
        job.join(table, survives_exec=True)
    # Otherwise each job prints the line when it imports a patched package: a command may start many jobs, or none.
    if announce and (device := choice.if_certain()):
        Messages(table).announce(device)


def interpreter_flags() -> list[str]:
    """Returns Python's own flags in ``python -u -O -m autopatch``, which the script should get too."""
    *flags, program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if re.fullmatch(r"-\w*mautopatch", program):
        flags.append(program.removesuffix("autopatch"))
    elif program != "autopatch":
        return []  # the console script: the flags in its shebang are not the user's
    if flags and flags[-1].endswith("m"):
        flags[-1] = flags[-1].removesuffix("m")
    if (sys.flags.ignore_environment or sys.flags.no_site) and not switched_off():
        raise UsageError("Python's -E, -I and -S keep it from loading autopatch. Run without them.")
    return [flag for flag in flags if flag != "-"]
