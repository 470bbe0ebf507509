"""Turns a worker that hangs into an error."""

import signal
from contextlib import contextmanager


@contextmanager
def patience(seconds):
    """The pool ends its workers as the error passes through it."""

    def give_up(*_):
        raise RuntimeError("the workers hang")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
