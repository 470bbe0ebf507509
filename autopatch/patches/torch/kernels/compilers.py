"""Keeps torch's compilers treating ``F.linear`` and SDPA as they do without the patches."""

from __future__ import annotations

from types import ModuleType

from autopatch.patches import context
from autopatch.patches.torch import tables


def register_patches(torch: ModuleType) -> None:
    tables.register_patches(torch)
    functional = torch.nn.functional
    for patch in (functional.linear, functional.scaled_dot_product_attention):
        rules = context.rules_on(patch)
        # torch.compile caches a graph on disk only if its functions are built in, or belong to this module. Our wraps
        # do nothing while it traces, but any other might change the graph.
        if rules and all(rule.built_in and rule.traits.speed_only for rule in rules):
            context.assign(patch, "__module__", functional.__name__)
