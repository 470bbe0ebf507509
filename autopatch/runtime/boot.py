"""Starts the engine from the ``AUTOPATCH_*`` variables. It must import even where wrapt or packaging is missing."""

from __future__ import annotations

import os
import sys
from _thread import allocate_lock
from typing import TYPE_CHECKING

from autopatch._gate import CHECKED_VARIABLE, GATE, fingerprint
from autopatch.base import layout, process
from autopatch.base.errors import AutopatchError, UsageError
from autopatch.runtime.stop import exit_now, stop_run
from autopatch.table.options import Options

if TYPE_CHECKING:
    from autopatch.table.table import Table

_DEPENDENCIES = ("wrapt", "packaging", *(["tomli"] if sys.version_info < (3, 11) else []))
_publishing = allocate_lock()


def missing_dependencies() -> str:
    """Returns a message that names the dependencies that this interpreter lacks, or "" if it has all."""
    absent = [name for name in _DEPENDENCIES if name not in sys.modules and not GATE.find_unhooked(name, None)]
    return f"{sys.executable} lacks {' and '.join(absent)} (pip install {' '.join(absent)})" if absent else ""


def boot(at_startup: bool = False) -> None:
    """Reads the options and the rules, and starts the run. ``at_startup`` is true when called from sitecustomize."""
    try:
        options = Options.from_environment()
        if lack := missing_dependencies():
            if options.strict:
                raise UsageError(f"cannot start: {lack}.")
            # Most likely an unrelated interpreter that inherited PYTHONPATH: warn only if it would have been patched.
            if options.rules or not at_startup:
                GATE.close()
                process.say(f"warning: nothing is patched in this process: {lack}.")
            return
        from autopatch.runtime import current
        from autopatch.runtime.host import TrainingHost
        from autopatch.table.table import Table

        run = current.Run(Table(options), TrainingHost)
        with _publishing:  # two threads may both have come this far
            if current.run is not None:
                return
            os.environ.update(checked_environment(run.table))
            current.begin(run, run.table.rules.values())
        run.session.catch_up(run.table.rules.values())
    except AutopatchError as error:
        status = 2 if isinstance(error, UsageError) else 1
        if not at_startup:
            stop_run(str(error), status, GATE.finish)
        # From sitecustomize, an exception would let the script run unpatched, and SystemExit is a crash.
        process.say(str(error))
        exit_now(status)


def checked_environment(table: Table) -> dict[str, str]:
    """Returns the variables that pass the options to a child process, and spare it validating them again."""
    variables = table.chosen.as_environment()
    packages = {rule.target.parts[0] for rule in table.rules.values() if not rule.built_in}
    # A report needs the engine at exit, and the engine cannot start inside an import that it needs itself.
    adds = any(rule.action == "add" and not rule.built_in for rule in table.rules.values())
    needs_engine = table.options.report or table.options.check or table.options.enable or adds
    is_lazy = not needs_engine and packages.isdisjoint({*sys.stdlib_module_names, *_DEPENDENCIES})
    choices = fingerprint({**os.environ, **variables})
    if choices:
        variables[CHECKED_VARIABLE] = " ".join([choices, *sorted(packages)]) if is_lazy else ""
    return variables


def python_path() -> str:
    """Returns ``PYTHONPATH`` with the folder of autopatch's sitecustomize first."""
    if os.pathsep in layout.SITE:
        raise UsageError(
            f'autopatch lies under a path with "{os.pathsep}", which PYTHONPATH cannot hold: {layout.SITE}\n'
            "  Move it, or install it with pip."
        )
    others = os.environ.get("PYTHONPATH", "")
    entries = [entry for entry in others.split(os.pathsep) if entry != layout.SITE] if others else []
    return os.pathsep.join([layout.SITE, *entries])
