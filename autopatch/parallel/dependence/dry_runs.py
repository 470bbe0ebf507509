"""Keeps a dry run of a module from changing what the script does next."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from autopatch.base import outcomes


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Runs compiled modules eagerly. Code that the compiler first meets under a dispatch mode is never compiled."""
    frames: Any = torch._C._dynamo.eval_frame
    callback = frames.set_eval_frame(None)  # torch refuses to change its stance inside compiled code
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        frames.set_eval_frame(callback)


@contextmanager
def without_side_effects(device: torch.device) -> Iterator[None]:
    """Runs a block without gradients, and without effect on torch's generators, its caches or the report."""
    had_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # or the real run would reuse weights that were cast under no_grad
    generators = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    try:
        with _uncompiled(), _disable_current_modes(), torch.no_grad(), generators, outcomes.trial():
            torch.default_generator.manual_seed(0)  # so that all ranks pick the same experts
            yield
    finally:
        torch.set_autocast_cache_enabled(had_cache)
