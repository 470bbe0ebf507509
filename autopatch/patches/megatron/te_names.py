"""Gives Megatron's modules the names that they would have imported from Transformer Engine."""

from __future__ import annotations

from functools import wraps
from types import ModuleType
from typing import Any

from autopatch.patches import context
from autopatch.patches.arguments import Function
from autopatch.patches.megatron import extensions

_TE = "transformer_engine"


def supply_layers(module: ModuleType) -> None:
    extensions.skip_if_works(_TE)
    from autopatch.patches.megatron import te_grouped, te_layers

    for source in (te_layers, te_grouped):
        for name, layer in vars(source).items():
            if name.startswith("TE"):
                context.assign(module, name, layer)


def supply_provider(module: ModuleType) -> None:
    supply_layers(module)
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
    from megatron.core.transformer.mlp import MLP

    context.assign(module, "TESpecProvider", TESpecProvider)
    context.assign(module, "TEFusedMLP", MLP)


def provide_everything(module: ModuleType) -> None:
    """The provider asks for the version only to avoid what an old Transformer Engine lacks."""
    supply_layers(module)
    context.assign(module, "is_te_min_version", lambda *args, **kwargs: True)


def no_router_gemm(module: ModuleType) -> None:
    extensions.skip_if_works(_TE)
    context.assign(module, "te_general_gemm", None)


def false_if_absent(original: Function) -> Function:
    present = extensions.works(_TE)

    @wraps(original)
    def is_te_min_version(*args: Any, **kwargs: Any) -> Any:
        return present and original(*args, **kwargs)

    return is_te_min_version
