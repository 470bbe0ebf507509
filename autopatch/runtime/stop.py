"""Stops the run from inside an import, even where the importer swallows every error."""

from __future__ import annotations

import gc
import io
import opcode
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from autopatch.base.errors import AutopatchError
from autopatch.base.process import say


def stop_run(message: str, status: int, at_exit: Callable[[], None]) -> NoReturn:
    """Prints a message and exits like ``sys.exit``, so that ``finally`` blocks run and ``except Exception`` does not.

    A bare ``except`` could still swallow that, and in a thread it would end only the thread. So the frames on the stack
    are traced, and the process ends as soon as one of them resumes normal execution.
    """
    if hasattr(sys, "ps1"):  # an interactive session outlives its errors
        raise AutopatchError(message) from None
    say(message)
    stop = SystemExit(status)

    def watch(frame: FrameType, event: str, _argument: object) -> Any:
        operation = opcode.opname[frame.f_code.co_code[frame.f_lasti]]
        went_on = event == "line" and operation != "PUSH_EXC_INFO" and not _is_being_handled(stop)
        if went_on or (event == "return" and operation.startswith("RETURN")):
            try:
                at_exit()
            finally:
                exit_now(status)
        return watch

    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        frame.f_trace = watch
        frame = frame.f_back
    sys.settrace(lambda *_: None)  # a frame's own tracer runs only while there is a global one
    raise stop from None


def _is_being_handled(stop: BaseException) -> bool:
    error = sys.exc_info()[1]
    while error is not None and error is not stop:
        error = error.__context__
    return error is stop


def exit_now(status: int) -> NoReturn:
    """Flushes all open files and ends the process at once, for where an exception would be swallowed."""
    for item in gc.get_objects():
        if issubclass(type(item), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with suppress(Exception):
                item.flush()
    os._exit(status)
