"""Declares what the memory settings need to know of the library that a layer comes from."""

from __future__ import annotations

from typing import Any

from torch import nn

from autopatch.base import outcomes
from autopatch.base.compiling import at_trace_time
from autopatch.kernels.memory.recipes import Facts
from autopatch.kernels.memory.state import Part
from autopatch.patches import context
from autopatch.patches.memory.levels import Choice, Level


class Library:
    rule: str
    token_dim: int  # of the hidden states
    can_compile = True  # whether torch's own checkpoint restores all of the library's global state

    def __init__(self, choice: Choice) -> None:
        self.choice = choice

    def facts(self, _layer: nn.Module) -> Facts:
        """Returns what recipes need beyond the layer's graph and the eps of its norms."""
        return Facts()

    def is_cache(self, _value: Any) -> bool:
        return False

    def argument(self, value: Any) -> Any:
        """Returns what a layer gets at the level ``layer`` in place of one of its arguments."""
        return value

    def copy_of(self, argument: Any) -> Any:
        """Returns an argument in a form that a call can change without effect on the original."""
        return argument.copy() if type(argument) in (dict, list) else argument

    def state(self) -> list[Part]:
        """Returns the library's global state that a recomputation reads or changes."""
        return []

    def why_not_twice(self, _module: nn.Module, _arguments: list[Any]) -> str:
        """Says why this call cannot be recomputed, or returns "" if it can."""
        return ""

    def may_stop_early(self, _module: nn.Module) -> bool:
        """Says whether a recomputation may end as soon as it has made the last tensor that backward needs."""
        return True

    def is_per_token(self, _mlp: nn.Module) -> bool | None:
        """Says whether an MLP treats each token independently, or returns None to leave that to a dry run."""
        return None


@at_trace_time
def tell(rule: str, name: str, level: int, reason: str, is_asked_for: bool = True) -> None:
    """Counts a call that does not get its level, and warns of it if the user has asked for that level."""
    outcomes.count_layer(rule, name, reason)
    if is_asked_for and not outcomes.is_trial():
        setting = f"recompute={Level(level).name}" if level else "offload=true"
        context.warn(f"{name} does not get all of {setting}: {reason}.")
