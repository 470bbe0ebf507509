"""The value by which a kernel declines a call."""


class Stock(str):
    """A kernel returns this in place of a result to leave the call to the unpatched code. The text says why."""
