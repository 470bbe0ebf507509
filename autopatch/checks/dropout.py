"""Two right implementations draw different dropout masks, so comparisons are made without dropout."""

from __future__ import annotations

import re

import torch

_RATE = re.compile(r"dropout|pdrop|drop_p|drop_rate|layerdrop|jitter")


def is_rate(name: str, value: object) -> bool:
    return type(value) is float and 0 < value < 1 and bool(_RATE.search(name))


def turn_off(owner: object) -> bool:
    """In a layer or a config, and not in its children. True if any was on."""
    attributes = getattr(owner, "__dict__", {})
    names = [name for name, value in attributes.items() if is_rate(name, value)]
    if isinstance(owner, torch.nn.modules.dropout._DropoutNd) and attributes["p"]:
        names.append("p")
    attributes.update(dict.fromkeys(names, 0.0))
    return bool(names)
