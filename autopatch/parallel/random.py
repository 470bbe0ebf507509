"""Random numbers for a shard, and for what all ranks of a group compute alike."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_HOST = torch.device("cpu")


def _generator(device: torch.device) -> torch.Generator:
    return (
        torch.default_generator
        if device.type == "cpu"
        else torch.get_device_module(device).default_generators[device.index]
    )


def state(device: torch.device, start: int = 0) -> int:
    """A hash of the generator's state."""
    return zlib.crc32(_generator(device).get_state().numpy().tobytes(), start)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The script's generator moves on by one draw if any were made meanwhile, however many."""
    generator = _generator(device)
    own = generator.get_state()
    generator.manual_seed(seed)
    unused = generator.get_state()
    try:
        yield
    finally:
        was_used = not generator.get_state().equal(unused)
        generator.set_state(own)
        if was_used:
            torch.rand(1, device=device)


@contextmanager
def of_own_shard(rank: int, device: torch.device) -> Iterator[None]:
    """Gives each rank dropout masks of its own, and keeps the script's generator in step on all ranks.

    Shards of unequal length would draw unequal amounts, and the ranks' next shuffles would differ. The seed depends
    on the generator's state alone, so a checkpoint that restores the state gets the same masks again.
    """
    with _seeded(state(device, rank), device):
        yield


def states(device: torch.device) -> list[int]:
    return [state(place) for place in dict.fromkeys((_HOST, device))]


@contextmanager
def alike(of_each_rank: list[list[int]], device: torch.device) -> Iterator[None]:
    """With a seed for each rank, the ranks of a group would drop other entries of one tensor, or other layers."""
    with ExitStack() as stack:
        for place, seeds in zip(dict.fromkeys((_HOST, device)), zip(*of_each_rank, strict=True), strict=True):
            if len(set(seeds)) > 1:
                stack.enter_context(_seeded(seeds[0], place))
        yield
