"""Defines autopatch's errors, and the "Did you mean" hint that goes in them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from autopatch.base.types import Status


class AutopatchError(RuntimeError):
    """Is raised for a wrong option, a bad rule file, a rule that cannot apply, or a CUDA call with no equivalent."""


class UsageError(AutopatchError):
    """Is raised for a wrong option or a bad rule file, and gives exit status 2."""


class StrictError(AutopatchError):
    """Is raised in place of a warning under ``--strict``."""


class RuleProblem(Exception):
    """Says why one rule cannot apply. The engine records it as the rule's status, and may warn or stop the run."""

    status: Status = "failed"


class Missing(RuleProblem):
    """Says that a rule's target does not exist."""

    status = "missing"

    def __init__(self, fact: str, hint: Callable[[], str] = str) -> None:
        super().__init__(fact)
        self.hint = hint  # lazy: it is slow, and most missing targets are optional or not defined yet


class Skipped(RuleProblem):
    """Says that a rule is left off on purpose, as for another device or library version."""

    status = "skipped"


class Wait(Exception):
    """Says that a rule must be tried again once ``module`` has finished loading."""

    def __init__(self, module: str) -> None:
        self.module = module


def nearest(name: str, valid: Iterable[str]) -> str:
    """Returns a "Did you mean" hint for a wrong name, with a leading space, or "" if there is nothing to suggest."""
    import difflib

    names = sorted({candidate for candidate in valid if isinstance(candidate, str)})
    close = difflib.get_close_matches(name, names, n=3)
    if close:
        return " Did you mean " + " or ".join(f'"{candidate}"' for candidate in close) + "?"
    return f" Valid names: {', '.join(names)}." if 0 < len(names) <= 20 else ""
