"""Errors, and the hints that go in them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from autopatch.base.types import Status


class AutopatchError(RuntimeError):
    """A wrong option, a bad rule file, a rule that cannot apply, or a call that cannot be mapped."""


class UsageError(AutopatchError):
    """A wrong option or a bad rule file: exit status 2."""


class StrictError(AutopatchError):
    """A warning under ``--strict``."""


class RuleProblem(Exception):
    """Why one rule cannot apply. The session turns it into a status, and a warning or an error."""

    status: Status = "failed"


class Missing(RuleProblem):
    status = "missing"

    def __init__(self, fact: str, hint: Callable[[], str] = str) -> None:
        super().__init__(fact)
        self.hint = hint  # costly, and most targets that are missing are optional or still to come


class Skipped(RuleProblem):
    status = "skipped"


class Wait(Exception):
    """The rule can be decided only once this module has finished loading."""

    def __init__(self, module: str) -> None:
        self.module = module


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the valid names most like a wrong one."""
    import difflib

    names = sorted({candidate for candidate in valid if isinstance(candidate, str)})
    close = difflib.get_close_matches(name, names, n=3)
    if close:
        return " Did you mean " + " or ".join(f'"{candidate}"' for candidate in close) + "?"
    return f" Valid names: {', '.join(names)}." if 0 < len(names) <= 20 else ""
