"""Finds the layers of a model that may be RMSNorm, and sends those that are to the kernel."""

from __future__ import annotations

from torch import nn

from autopatch.base.types import Function
from autopatch.patches.fusing import layers, norms, tracing

RULE = "kernels-transformers.rms-norm"


def in_every_model(post_init: Function) -> Function:
    def visit(layer: nn.Module) -> None:
        if (weight := norms.only_parameter(layer)) is not None and weight[1].dim() == 1 and not layer._modules:
            layers.wrap_method(type(layer), "forward", RULE, _wrap)

    return layers.for_each_layer(post_init, RULE, visit)


def _wrap(forward: Function) -> Function:
    # kernels-torch has met a script's own norm first, before it was known to be part of a transformers model.
    return norms.fused(
        RULE, forward if layers.lacks(forward, "kernels-torch.rms-norm-layers") else tracing.stock(forward)
    )
