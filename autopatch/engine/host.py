"""What the engine asks of the program that embeds it."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NoReturn

from autopatch.base import process
from autopatch.base.errors import AutopatchError, RuleProblem
from autopatch.base.types import Function
from autopatch.engine import counting
from autopatch.table.rules import Rule


class Host:
    """The policy around the engine. As it stands it applies every rule, and raises when one cannot apply.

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
        """May raise ``Skipped`` for a rule whose target must not even be looked for."""

    def check_conditions(self, rule: Rule) -> None:
        """May raise ``Skipped`` or ``Wait`` for a rule that is about to apply."""

    def steps_aside(self, rule: Rule) -> bool:
        """Says whether a rule is left off where the code that it relies on has changed. If not, it only warns."""
        return rule.traits.speed_only

    def make_patch(self, function: Function, original: Any, rule: Rule, tally: counting.Tally) -> Function:
        """Returns what is installed in place of ``original``, for a rule whose code has made ``function``."""
        return counting.look_alike(counting.forwarder(function, counting.counter(tally)), function, original, rule)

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
        """Takes a message that only a verbose run shows."""

    def stop(self, error: AutopatchError) -> NoReturn:
        """Ends the run for an error that arose inside an import."""
        raise error

    def finish(self) -> None:
        """Is called as the process exits."""
