"""Emulates the host's and the device's random streams on a CPU, which has only one default generator.

There is one stream, as in a script ported by hand, until the script sets the device's seed or state alone. Then the
device keeps the default generator, since dropout can draw from no other, and the host gets a second one.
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
        self.are_separate = False
        self.stay_separate = False  # even if their states are equal
        self.host_seed: int | None = None
        self.scrambled_seed: int | None = None  # the device's actual seed, if it is not the one asked for

    def separate(self) -> None:
        """Gives the host a stream of its own, which starts from the current state."""
        if not self.are_separate:
            self.host.set_state(torch.default_generator.get_state())
            context.assign(self, "are_separate", True)

    def merge_if_equal(self) -> None:
        """Goes back to one stream if both states are equal, as on resuming a run that had only one."""
        if not self.stay_separate and self.host.get_state().equal(torch.default_generator.get_state()):
            self.are_separate = False


streams = _Streams()


@contextmanager
def single_stream() -> Iterator[None]:
    """Sends all draws inside the block, the host's too, to torch's default generator."""
    were_separate, streams.are_separate = streams.are_separate, False
    try:
        yield
    finally:
        streams.are_separate = were_separate


@contextmanager
def on_the_host() -> Iterator[None]:
    """Sends all draws inside the block to the host's stream."""
    if not streams.are_separate:
        yield
        return
    device_state = torch.default_generator.get_state()
    torch.default_generator.set_state(streams.host.get_state())
    try:
        with single_stream():
            yield
    finally:
        streams.host.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(device_state)


def _is_by_script() -> bool:
    return callers.script_test()()


def seed_device(seed: int) -> None:
    """Seeds the device's stream, and separates the host's from it if the script seeds only the device."""
    if callers.calling_module() == "torch.random":  # torch.manual_seed, which seeds both
        streams.are_separate, streams.stay_separate, streams.host_seed = False, False, seed
    elif streams.host_seed is not None and not streams.stay_separate and _is_by_script():
        # With seed + rank for the device, rank 0 must separate too, or its dropout would shift its shuffles.
        has_replicas = (process.world_size() or 1) > context.cp_size()
        if has_replicas or not torch.Generator().manual_seed(seed).get_state().equal(
            torch.default_generator.get_state()
        ):
            streams.separate()
        if has_replicas and seed == streams.host_seed:  # or noise on the device would repeat the host's numbers
            seed = streams.scrambled_seed = seed ^ _SCRAMBLE
    torch.default_generator.manual_seed(seed)


def seed_of_device() -> int:
    """Returns the seed that the device's stream was asked to use."""
    seed = int(torch.default_generator.initial_seed())
    return seed ^ _SCRAMBLE if seed == streams.scrambled_seed else seed


def set_device_state(state: Tensor) -> None:
    if by_script := _is_by_script():
        streams.separate()
    torch.default_generator.set_state(state)
    if by_script:
        streams.merge_if_equal()


def host_state(original: Function) -> Function:
    """Wraps ``get_rng_state``, ``set_rng_state`` or ``initial_seed`` to act on the host's stream for the script.

    Libraries get the device's stream, as activation checkpointing saves this state in order to repeat dropout.
    """
    called_by_script = callers.script_test()

    @wraps(original)
    def access(*args: Any, **kwargs: Any) -> Any:
        if not (streams.are_separate and called_by_script()):
            return original(*args, **kwargs)
        with on_the_host():
            result = original(*args, **kwargs)
        streams.merge_if_equal()
        return result

    return access


def fork_both(original: Function) -> Function:
    """Makes ``fork_rng`` restore the host's stream as well as the device's."""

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


def draw_on_tensor_side(original: Function) -> Function:
    """Makes an in-place draw, such as ``normal_``, use the host's stream for a tensor that is marked as on the host.

    Weights are initialised that way, and a DataLoader draws its seed that way.
    """

    @wraps(original)
    def draw(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not streams.are_separate or torch.compiler.is_compiling() or sides.of(self) in (None, sides.Side.DEVICE):
            return original(self, *args, **kwargs)
        with on_the_host():
            return original(self, *args, **kwargs)

    return draw
