"""Keeps a dry run of a module from changing what the script does next."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from autopatch.base import outcomes


@contextmanager
def without_side_effects(device: torch.device) -> Iterator[None]:
    """Runs a block without gradients, and without effect on torch's generators, the autocast cache or the report."""
    had_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # or the real run would reuse weights that were cast under no_grad
    generators = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    try:
        with _disable_current_modes(), torch.no_grad(), generators, outcomes.trial():
            torch.default_generator.manual_seed(0)  # so that all ranks pick the same experts
            yield
    finally:
        torch.set_autocast_cache_enabled(had_cache)
