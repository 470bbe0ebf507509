"""Defines the callbacks through which the program that embeds the engine sets its policy."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NoReturn

from autopatch.base import process
from autopatch.base.errors import AutopatchError, RuleProblem
from autopatch.base.types import Function
from autopatch.engine import counting
from autopatch.table.rules import Rule


class Host:
    """Decides which rules apply and what a failure does. This default applies every rule, and raises on failure.

    ``runtime.host.TrainingHost`` is the subclass that autopatch runs with.
    """

    packages: tuple[str, ...] = ()  # watched even if no rule names them
    checks_reliance = True  # whether a rule's ``relies_on`` is compared with the installed source

    def why_off(self, rule: Rule) -> str:
        """Says why a rule is off before anything has loaded, or returns "" if it is on."""
        return ""

    def why_off_so_far(self, rule: Rule) -> str:
        """Says why ``check_conditions`` will skip a rule, if that is known without importing anything."""
        return ""

    def before_rules(self) -> None:
        """Is called each time that a watched module has loaded, before its rules are tried."""

    def before_lookup(self, rule: Rule) -> None:
        """Is called before a rule's target is looked up, and may raise ``Skipped`` to prevent that."""

    def check_conditions(self, rule: Rule) -> None:
        """Is called before a rule applies, and may raise ``Skipped`` or ``Wait``."""

    def skips_if_untested(self, rule: Rule) -> bool:
        """Says whether a rule is skipped when its ``relies_on`` code has changed. If not, it applies with a warning."""
        return rule.traits.speed_only

    def make_patch(self, function: Function, original: Any, rule: Rule, tally: counting.Tally) -> Function:
        """Returns what is installed in place of ``original``, for a rule whose code has made ``function``."""
        return counting.with_metadata(counting.forwarder(function, counting.counter(tally)), function, original, rule)

    def searches_heap_for(self, original: object) -> bool:
        """Says whether old references to an object may be rebound outside of module globals."""
        return True

    def tolerates(self, name: str, module: ModuleType, error: Exception) -> bool:
        """Says whether an import goes on although the body of a watched module has raised."""
        return False

    def applied(self, rule: Rule) -> None:
        """Is called when a rule is in place."""

    def failed(self, rule: Rule, problem: RuleProblem) -> None:
        """Is called when a rule cannot apply. An ``AutopatchError`` from here stops the run."""
        raise AutopatchError(f"{rule} cannot apply. {problem}") from None

    def warn(self, message: str) -> None:
        process.say(f"warning: {message}")

    def detail(self, message: str) -> None:
        """Logs a message that only a verbose run shows."""

    def stop(self, error: AutopatchError) -> NoReturn:
        """Ends the run for an error that arose inside an import."""
        raise error

    def finish(self) -> None:
        """Is called as the process exits."""
