"""Two random streams on a CPU, whose one generator must play both the host's and the device's.

They are one stream, as in a script edited by hand, until the script sets the device's alone. Then the device keeps
torch's generator, since dropout can draw from no other, and the host's draws go to a second one.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from autopatch.base import process
from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import callers
from autopatch.patches.torch.cpu import sides

_SCRAMBLE = 0x5BD1E995


class _Streams:
    def __init__(self) -> None:
        self.host = torch.Generator()
        self.are_apart = False
        self.stay_apart = False  # even if their states are equal
        self.host_seed: int | None = None
        self.scrambled: int | None = None  # the device's seed, if that is not the one that was asked for

    def part(self) -> None:
        if not self.are_apart:
            self.host.set_state(torch.default_generator.get_state())
            context.assign(self, "are_apart", True)

    def join_if_equal(self) -> None:
        """A run that resumes from two equal states had one stream."""
        if not self.stay_apart and self.host.get_state().equal(torch.default_generator.get_state()):
            self.are_apart = False


streams = _Streams()


@contextmanager
def as_one() -> Iterator[None]:
    were_apart, streams.are_apart = streams.are_apart, False
    try:
        yield
    finally:
        streams.are_apart = were_apart


@contextmanager
def on_the_host() -> Iterator[None]:
    if not streams.are_apart:
        yield
        return
    of_device = torch.default_generator.get_state()
    torch.default_generator.set_state(streams.host.get_state())
    try:
        with as_one():
            yield
    finally:
        streams.host.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(of_device)


def _is_by_script() -> bool:
    return callers.script_test()()


def seed_device(seed: int) -> None:
    if callers.calling_module() == "torch.random":  # torch.manual_seed, which seeds both
        streams.are_apart, streams.stay_apart, streams.host_seed = False, False, seed
    elif streams.host_seed is not None and not streams.stay_apart and _is_by_script():
        # With seed + rank for the device, rank 0 must part too, or its dropout would shift its shuffles.
        has_replicas = (process.world_size() or 1) > context.cp_size()
        if has_replicas or not torch.Generator().manual_seed(seed).get_state().equal(
            torch.default_generator.get_state()
        ):
            streams.part()
        if has_replicas and seed == streams.host_seed:  # or noise on the device would repeat the host's numbers
            seed = streams.scrambled = seed ^ _SCRAMBLE
    torch.default_generator.manual_seed(seed)


def seed_of_device() -> int:
    seed = int(torch.default_generator.initial_seed())
    return seed ^ _SCRAMBLE if seed == streams.scrambled else seed


def set_device_state(state: Tensor) -> None:
    if by_script := _is_by_script():
        streams.part()
    torch.default_generator.set_state(state)
    if by_script:
        streams.join_if_equal()


def host_state(original: Function) -> Function:
    """torch's own checkpointing reads the state in order to repeat dropout, and so gets the device's."""
    called_by_script = callers.script_test()

    @wraps(original)
    def access(*args: Any, **kwargs: Any) -> Any:
        if not (streams.are_apart and called_by_script()):
            return original(*args, **kwargs)
        with on_the_host():
            result = original(*args, **kwargs)
        streams.join_if_equal()
        return result

    return access


def fork_both(original: Function) -> Function:
    @wraps(original)
    @contextmanager
    def fork_rng(*args: Any, **kwargs: Any) -> Iterator[None]:
        before, state = dict(vars(streams)), streams.host.get_state()
        try:
            with original(*args, **kwargs):
                yield
        finally:
            if kwargs.get("enabled", args[1] if len(args) > 1 else True):
                vars(streams).update(before)
                streams.host.set_state(state)

    return fork_rng


def where_the_tensor_is(original: Function) -> Function:
    """For a draw in place. Weights are initialised that way, and loaders draw their seeds."""

    @wraps(original)
    def draw(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not streams.are_apart or torch.compiler.is_compiling() or sides.of(self) in (None, sides.Side.DEVICE):
            return original(self, *args, **kwargs)
        with on_the_host():
            return original(self, *args, **kwargs)

    return draw
