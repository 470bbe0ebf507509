"""Gives Megatron's modules the names that they would have imported from Transformer Engine."""

from __future__ import annotations

import sys
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from packaging.version import Version

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.arguments import editing
from autopatch.patches.megatron import extensions


def supply_layers(module: ModuleType) -> None:
    extensions.skip_if_works(extensions.TE)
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
    for holder in (module, sys.modules["megatron.core.extensions.transformer_engine"]):
        context.assign(holder, "TEFusedMLP", MLP)


def as_if_installed(module: ModuleType) -> None:
    """Supplies our layers and reports Transformer Engine as installed, in a module that asks only to choose layers."""
    supply_layers(module)
    context.assign(module, "HAVE_TE", True)
    context.assign(module, "is_te_min_version", lambda *args, **kwargs: True)


def masks_of_a_recent_version(module: ModuleType) -> None:
    """Makes T5's dataset shape its masks as for Transformer Engine 1.10 and later, which our attention takes."""
    extensions.skip_if_works(extensions.TE)
    context.assign(module, "get_te_version", lambda: Version("1.10.0"))


def norms_that_take_a_config(original: Function) -> Function:
    """Gives ``CLIPViTModel`` our ``TENorm`` in place of torch's LayerNorm, which it would build with a config."""
    from autopatch.patches.megatron.te_layers import TENorm

    def buildable(norm: Any) -> Any:
        return TENorm if norm is torch.nn.LayerNorm else norm

    return editing(original, ln_pre_impl=buildable, ln_post_impl=buildable)


def te_is_there(original: Function) -> Function:
    """Makes Megatron's ``require`` pass for Transformer Engine, whose layers we supply."""

    @wraps(original)
    def require(requirement: str, *args: Any, **kwargs: Any) -> Any:
        return None if requirement == extensions.TE else original(requirement, *args, **kwargs)

    return require


def nothing_is_quantized(module: ModuleType) -> None:
    """Defines ``QuantizedTensor`` as an empty class where Megatron left it as None, so that ``isinstance`` works."""
    if vars(module).get("QuantizedTensor", object) is None:
        context.assign(module, "QuantizedTensor", type("QuantizedTensor", (), {}))


def no_router_gemm(module: ModuleType) -> None:
    extensions.skip_if_works(extensions.TE)
    context.assign(module, "te_general_gemm", None)


def false_if_absent(original: Function) -> Function:
    present = extensions.works(extensions.TE)

    @wraps(original)
    def is_te_min_version(*args: Any, **kwargs: Any) -> Any:
        return present and original(*args, **kwargs)

    return is_te_min_version
