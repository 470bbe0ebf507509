"""Translates MindSpeed's choice of a method for context parallelism."""

from __future__ import annotations

from autopatch.table.flags import experts
from autopatch.table.flags.command_line import CommandLine, Refused


def ring_around_ulysses(line: CommandLine) -> None:
    experts.capacity_of_context_ranks(line)
    if (size := line.size("context")) == 1:  # --cp may give a size, which only the run knows
        if "--ulysses-degree-in-cp" in line:
            line.attributes["ulysses_degree_in_cp"] = line.positive("--ulysses-degree-in-cp")
        return
    if size % (degree := line.positive("--ulysses-degree-in-cp")):
        raise Refused("It needs --ulysses-degree-in-cp to divide --context-parallel-size.")
    line.put("--cp-comm-type", "a2a+p2p")
    line.put("--hierarchical-context-parallel-sizes", degree, size // degree)
