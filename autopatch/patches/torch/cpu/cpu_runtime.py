"""Implements ``torch.cuda``'s functions and classes on a CPU, where all work is done by the time a call returns."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch

from autopatch.patches import context
from autopatch.patches.torch.cpu import generators, gloo, memory, sides
from autopatch.patches.torch.names import visible_devices

_GPU_RNG_STATE_BYTES = 16  # a seed and an offset


def _clocks() -> tuple[float, float]:
    return time.process_time(), time.perf_counter()


_current = SimpleNamespace(index=0, clocks=_clocks())
os.register_at_fork(after_in_child=lambda: setattr(_current, "clocks", _clocks()))  # a child's CPU time starts at 0


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


init = ipc_collect = set_stream = set_sync_debug_mode = record_stream = _nothing
mem_get_info = memory.mem_get_info


def get_sync_debug_mode() -> int:
    return 0


def synchronize(device: Any = None) -> None:
    gloo.wait_for_collectives()


def _lazy_call(function: Callable[[], object], **kwargs: Any) -> None:
    function()  # CUDA queues it until the driver starts, which here is never


# Devices: each local rank has an index, and they all mean the CPU.


def device_count() -> int:
    """Returns how many GPUs the CPU poses as, which is never fewer than there are local ranks."""
    listed = visible_devices(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    return max(int(context.setting("cpu_devices")) or len(listed), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def current_device() -> int:
    return int(_current.index)


def set_device(device: Any) -> None:
    if (index := sides.index_of(device)) is not None:
        _current.index = index


class device:
    def __init__(self, device: Any) -> None:
        self.idx = -1 if (index := sides.index_of(device)) is None else index

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *error: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(None)


def get_device_name(device: Any = None) -> str:
    return f"CPU ({platform.machine()})"


def get_device_properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(name=get_device_name(), total_memory=mem_get_info()[1], multi_processor_count=os.cpu_count())


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_current_stream_capturing() -> bool:
    return False


def can_device_access_peer(device: Any, peer_device: Any) -> bool:
    return False  # the devices are processes, which share no memory


def utilization(device: Any = None) -> int:
    """Returns the percentage of the cores' time that this process has used since the last call."""
    before, _current.clocks = _current.clocks, _clocks()
    busy, elapsed = (now - then for now, then in zip(_current.clocks, before, strict=True))
    return min(100, round(100 * busy / (elapsed * (os.cpu_count() or 1)))) if elapsed else 0


# Random numbers: torch's default generator serves as the device's.


def manual_seed(seed: int) -> None:
    generators.seed_device(int(seed))


def seed() -> None:
    generators.seed_device(torch.Generator().seed())


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return generators.seed_of_device()


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.default_generator.get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state() for _ in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    if new_state.numel() != _GPU_RNG_STATE_BYTES:
        generators.set_device_state(new_state)
        return
    context.warn("the CPU cannot continue a GPU's random stream, so the saved state only seeds a new one.")
    manual_seed(hash(tuple(new_state.tolist())))


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    if states := list(new_states):
        set_rng_state(states[current_device() % len(states)])


# Streams and events.


class Event:
    # Not a torch.Event, which torch.compile would put in its graph.
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded_at: float | None = None

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if self._recorded_at is None or end_event._recorded_at is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    wait = synchronize = _nothing


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, device="cpu")

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def __enter__(self) -> Stream:
        return self

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    __exit__ = wait_event = wait_stream = synchronize = _nothing


class ExternalStream(Stream):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise context.refusal("device-torch.allocator-classes", "the CPU cannot use a stream that CUDA created.")


_only_stream = Stream()


def current_stream(device: Any = None) -> Stream:
    return _only_stream


default_stream = current_stream


class StreamContext:
    def __init__(self, stream: Any) -> None:
        self.stream = stream

    __enter__ = __exit__ = _nothing


def stream(stream: Any) -> StreamContext:
    return StreamContext(stream)
