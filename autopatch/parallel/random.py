"""Random state under context parallelism: different on each rank for shards, and equal for replicated code."""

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
    """Returns a hash of the state of the device's default generator. Each ``start`` gives a different hash."""
    return zlib.crc32(_generator(device).get_state().numpy().tobytes(), start)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Reseeds the default generator for the block, and then restores it, advanced by one draw if the block drew any."""
    generator = _generator(device)
    saved = generator.get_state()
    generator.manual_seed(seed)
    unused = generator.get_state()
    try:
        yield
    finally:
        was_used = not generator.get_state().equal(unused)
        generator.set_state(saved)
        if was_used:
            torch.rand(1, device=device)


@contextmanager
def per_rank(rank: int, device: torch.device) -> Iterator[None]:
    """Gives each rank its own dropout masks inside the block, and keeps the script's generator equal on all ranks.

    Shards of unequal length would draw unequal amounts, and the ranks' next shuffles would differ. The seed depends
    only on the rank and the generator's state, so activation checkpointing, which restores that state, gets the same
    masks again.
    """
    with _seeded(state(device, rank), device):
        yield


def states(device: torch.device) -> list[int]:
    """Returns the hashes of the CPU's generator and, if ``device`` is another one, of that device's."""
    return [state(each_device) for each_device in dict.fromkeys((_HOST, device))]


@contextmanager
def same_on_all_ranks(states_by_rank: list[list[int]], device: torch.device) -> Iterator[None]:
    """Makes all ranks of the group draw the same random numbers inside the block, given each rank's ``states``.

    If the script seeds each rank differently, replicated code would otherwise drop different entries or layers on each.
    """
    with ExitStack() as stack:
        for each_device, seeds in zip(dict.fromkeys((_HOST, device)), zip(*states_by_rank, strict=True), strict=True):
            if len(set(seeds)) > 1:
                stack.enter_context(_seeded(seeds[0], each_device))
        yield
