"""Gives each context-parallel rank its own RNG state. The ranks are seeded alike, and would repeat a dropout mask."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def rank_local_rng(rank: int) -> Iterator[None]:
    """Runs the block on RNG states derived from the shared ones and the rank.

    Afterwards all ranks have the same states again, even if shards of unequal length drew unequal amounts.
    """
    shared = _states()
    local = {name: _branched(state, rank) for name, state in shared.items()}
    _set_states(local)
    try:
        yield
    finally:
        # A state that nothing drew from is not advanced: the script may sample its data from it.
        used = [name for name, state in _states().items() if name in local and not torch.equal(state, local[name])]
        _set_states({**shared, **{name: _advanced(shared[name]) for name in used}})


def _states() -> dict[str | None, Tensor]:
    """Returns the states of Megatron's RNG tracker by name, and the device's current state under None."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    tracked = {name: state for name, state in get_cuda_rng_tracker().get_states().items() if torch.is_tensor(state)}
    return {**tracked, None: torch.cuda.get_rng_state()}


def _set_states(states: dict[str | None, Tensor]) -> None:
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    tracker = get_cuda_rng_tracker()
    if tracked := {name: state for name, state in states.items() if name is not None}:
        tracker.set_states({**tracker.get_states(), **tracked})
    torch.cuda.set_rng_state(states[None])


def _branched(state: Tensor, rank: int) -> Tensor:
    return torch.Generator("cuda").manual_seed(zlib.crc32(state.numpy().tobytes(), rank)).get_state()


def _advanced(state: Tensor) -> Tensor:
    generator = torch.Generator("cuda")
    generator.set_state(state)
    torch.rand(1, generator=generator, device=generator.device)
    return generator.get_state()
