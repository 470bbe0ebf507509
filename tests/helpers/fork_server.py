"""Imports a library once, and then runs each job in forks of this process. ``forks.py`` starts it and sends the jobs.

python fork_server.py DESCRIPTOR [MODULE ...]
"""

import atexit
import faulthandler
import gc
import importlib
import os
import runpy
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection


def preload(modules):
    gc.disable()  # not gc.freeze(), which would hide these objects from the search for old references
    for name in modules:
        with suppress(ImportError):  # a job that needs it raises again
            importlib.import_module(name)
    gc.enable()
    gc.collect()


def become_a_new_process(job, variables):
    os.chdir(job["folder"])
    os.environ.update(variables)
    for descriptor, path in ((1, job["out"]), (2, job["err"])):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    faulthandler.register(signal.SIGUSR1, chain=True)
    # Ranks that began with one seed would hide code that fails to keep them in step.
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if process := sys.modules.get("autopatch.base.process"):  # or it takes this fork for a worker, which has no report
        os.environ[process.MAIN_VARIABLE] = str(os.getpid())
        os.environ.pop(process.OWNER_VARIABLE, None)
        process.mark_as_training_process()


def run_as_python_would(arguments):
    is_module = arguments[0] == "-m"
    sys.argv[:] = arguments[is_module:]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.abspath(arguments[0]))
    try:
        if is_module:
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    return 0


def fork(job, variables):
    if child := os.fork():
        return child
    status = 1
    try:
        become_a_new_process(job, variables)
        status = run_as_python_would(job["arguments"])
    except BaseException:
        traceback.print_exc()
    finally:
        try:  # all of Python's exit but the freeing of modules, which takes a second
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


def run(job):
    """Gives the first status other than 0, or None after a timeout. Like torchrun, it ends all ranks if one fails."""
    running, outcomes = {fork(job, variables) for variables in job["ranks"]}, []

    def end_all(outcome, number):
        outcomes.append(outcome)
        for child in running:
            with suppress(ProcessLookupError):
                os.kill(child, number)

    def time_out(*_):
        end_all(None, signal.SIGKILL if outcomes else signal.SIGUSR1)  # at first, each prints its stack
        signal.alarm(5)

    signal.signal(signal.SIGALRM, time_out)
    signal.alarm(job["timeout"])
    while running:
        child, status = os.wait()
        if child in running:
            running.remove(child)
            if status and not outcomes:
                end_all(os.waitstatus_to_exitcode(status), signal.SIGKILL)
    signal.alarm(0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return outcomes[0] if outcomes else 0


def main():
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    preload(sys.argv[2:])
    with suppress(EOFError):
        while True:
            connection.send(run(connection.recv()))
    os._exit(0)


if __name__ == "__main__":
    main()
