"""Supplies the one layer of heterogeneous models that Megatron defines only if Transformer Engine is installed."""

from __future__ import annotations

from types import ModuleType

from autopatch.patches import context
from autopatch.patches.megatron import extensions

_NAME = "TELayerNormColumnParallelLinearGathered"


def supply_linear_replacement(module: ModuleType) -> None:
    extensions.skip_if_works(extensions.TE)
    from autopatch.patches.megatron.te_layers import TELayerNormColumnParallelLinear

    # Megatron's local replacement gathers the output of its base class, and the next base now normalizes first.
    bases = (module.ColumnParallelLinearGathered, TELayerNormColumnParallelLinear)
    context.assign(module, _NAME, type(_NAME, bases, {"__module__": module.__name__}))
