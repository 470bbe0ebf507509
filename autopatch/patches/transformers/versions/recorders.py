"""Where transformers keeps what it records from inside layers for a model's output."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from autopatch.patches.transformers import versions


def records(layer: nn.Module) -> list[dict[str, Any]]:
    """The dicts that a call of this layer may add to. Each maps the name of an output to a list or a tuple."""
    if not versions.is_before(5, 2):
        return [collector] if (collector := _active_collector().get()) else []
    found = {id(record): record for part in layer.modules() for record in _held_by(vars(part).get("forward"))}
    return list(found.values())


def _active_collector() -> Any:
    from transformers.utils.output_capturing import _active_collector

    return _active_collector


def _held_by(forward: Any) -> Iterator[dict[str, Any]]:
    """Before 5.2, ``check_model_inputs`` gives a recorded module a ``forward`` with the dict in its closure."""
    while forward is not None:
        names = getattr(getattr(forward, "__code__", None), "co_freevars", ())
        if "collected_outputs" in names:
            yield forward.__closure__[names.index("collected_outputs")].cell_contents
        forward = getattr(forward, "__wrapped__", None)
