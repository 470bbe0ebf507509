"""Finds where transformers keeps what it records from inside layers for a model's output, such as router logits."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from autopatch.patches.transformers import versions


def records(layer: nn.Module) -> list[dict[str, Any]]:
    """Returns the dicts that a call of this layer may add to. Each maps an output's name to a list or a tuple."""
    if not versions.is_before(5, 2):
        return [collector] if (collector := _active_collector().get()) else []
    found = {id(record): record for part in layer.modules() for record in _held_by(vars(part).get("forward"))}
    return list(found.values())


def _active_collector() -> Any:
    # By name, as doctor would report an import statement on the releases that lack the module and never come here.
    return importlib.import_module("transformers.utils.output_capturing")._active_collector


def _held_by(forward: Any) -> Iterator[dict[str, Any]]:
    """Yields the dicts in the closures of a ``forward`` and of what it wraps.

    Before 5.2, ``check_model_inputs`` gives each recorded module such a ``forward``.
    """
    while forward is not None:
        names = getattr(getattr(forward, "__code__", None), "co_freevars", ())
        if "collected_outputs" in names:
            yield forward.__closure__[names.index("collected_outputs")].cell_contents
        forward = getattr(forward, "__wrapped__", None)
