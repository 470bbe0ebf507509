"""Gives each context-parallel rank its own RNG state. The ranks are seeded alike, and would repeat a dropout mask."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_Name = str | None  # of a stream in Megatron's RNG tracker, or None for the device's current one
_TENSOR_PARALLEL = "model-parallel-rng"
# While the ranks draw apart, the tracker holds a common spare of each stream under a name with this prefix. Every
# kind of recomputation restores the tracker, and so these too.
_SPARE = "autopatch-spare:"
_NO_RANK = 2**31


@contextmanager
def rank_local_rng(rank: int) -> Iterator[None]:
    """Runs the block on RNG states derived from the shared ones and the rank.

    Afterwards all ranks have the same states again, even if shards of unequal length drew unequal amounts.
    """
    shared, is_outermost = _states(), not _spares()
    local = {name: _branched(state, rank) for name, state in shared.items()}
    spares = {name: _branched(state, _NO_RANK) for name, state in shared.items()} if is_outermost else {}
    _set_states(local)
    if is_outermost:
        _set_spares(spares)
    try:
        yield
    finally:
        # A state that nothing drew from is not advanced: the script may sample its data from it.
        used = _changed(local, _states()) | _changed(spares, _spares())
        _set_states({**shared, **{name: _advanced(shared[name]) for name in used}})
        if is_outermost:
            _set_spares({})


@contextmanager
def shared_rng(is_sequence_parallel: bool) -> Iterator[None]:
    """Inside ``rank_local_rng``, runs the block on RNG states that the context-parallel ranks have in common."""
    local, spares = _states(), _spares()
    sources: dict[_Name, _Name] = {name: name for name in spares}
    if is_sequence_parallel and _TENSOR_PARALLEL in spares:  # tensor-parallel ranks then hold different tokens
        sources[None] = _TENSOR_PARALLEL
    shared = {name: _branched(spares[source], name is None) for name, source in sources.items()}
    _set_states(shared)
    _set_spares({})
    try:
        yield
    finally:
        used = {sources[name] for name in _changed(shared, _states())}
        _set_states(local)
        _set_spares({**spares, **{name: _advanced(spares[name]) for name in used}})


def _changed(before: dict[_Name, Tensor], after: dict[_Name, Tensor]) -> set[_Name]:
    return {name for name, state in after.items() if name in before and not torch.equal(state, before[name])}


def _tracker() -> Any:
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    return get_cuda_rng_tracker()


def _states() -> dict[_Name, Tensor]:
    held = _tracker().get_states().items()
    tracked = {name: state for name, state in held if torch.is_tensor(state) and not name.startswith(_SPARE)}
    return {**tracked, None: torch.cuda.get_rng_state()}


def _set_states(states: dict[_Name, Tensor]) -> None:
    if tracked := {name: state for name, state in states.items() if name is not None}:
        _tracker().set_states({**_tracker().get_states(), **tracked})
    torch.cuda.set_rng_state(states[None])


def _spares() -> dict[_Name, Tensor]:
    held = _tracker().get_states().items()
    return {name.removeprefix(_SPARE) or None: state for name, state in held if name.startswith(_SPARE)}


def _set_spares(spares: dict[_Name, Tensor]) -> None:
    others = {name: state for name, state in _tracker().get_states().items() if not name.startswith(_SPARE)}
    # set_states would mark a tracker that the script has never seeded as initialised.
    _tracker().states_ = {**others, **{_SPARE + (name or ""): state for name, state in spares.items()}}


def _branched(state: Tensor, branch: int) -> Tensor:
    return torch.Generator("cuda").manual_seed(zlib.crc32(state.numpy().tobytes(), branch)).get_state()


def _advanced(state: Tensor) -> Tensor:
    generator = torch.Generator("cuda")
    generator.set_state(state)
    torch.rand(1, generator=generator, device=generator.device)
    return generator.get_state()
