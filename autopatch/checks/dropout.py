"""Turns dropout off for a comparison, because two correct implementations draw different masks."""

from __future__ import annotations

import re

import torch

_RATE = re.compile(r"dropout|pdrop|drop_p|drop_rate|layerdrop|jitter")


def is_rate(name: str, value: object) -> bool:
    """Says whether an argument or attribute looks like a dropout probability, by its name and value."""
    return type(value) is float and 0 < value < 1 and bool(_RATE.search(name))


def turn_off(owner: object) -> bool:
    """Zeroes the dropout rates of a layer or a config, but not of its children. Says whether any was on."""
    attributes = getattr(owner, "__dict__", {})
    names = [name for name, value in attributes.items() if is_rate(name, value)]
    if isinstance(owner, torch.nn.modules.dropout._DropoutNd) and attributes["p"]:
        names.append("p")
    attributes.update(dict.fromkeys(names, 0.0))
    return bool(names)
