"""Random numbers for a shard."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def of_own_shard(rank: int, device: torch.device) -> Iterator[None]:
    """Gives each rank dropout masks of its own, and keeps the script's generator in step on all ranks.

    Shards of unequal length would draw unequal amounts, and the ranks' next shuffles would differ. The seed depends
    on the generator's state alone, so a checkpoint that restores the state gets the same masks again.
    """
    if device.type == "cpu":
        generator = torch.default_generator
    else:
        generator = torch.get_device_module(device).default_generators[device.index]
    shared = generator.get_state()
    generator.manual_seed(zlib.crc32(shared.numpy().tobytes(), rank))
    unused = generator.get_state()
    try:
        yield
    finally:
        was_used = not generator.get_state().equal(unused)
        generator.set_state(shared)
        if was_used:
            torch.rand(1, device=device)
