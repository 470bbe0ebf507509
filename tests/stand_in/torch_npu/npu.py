"""``torch.npu``: the part of the real module that torch, transformers, accelerate and autopatch use."""

import os
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import torch
from torch import accelerator
from torch.accelerator import (  # noqa: F401
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)

_COUNT = int(os.environ.get("STAND_IN_NPUS", 8))
_MEMORY = 64 * 2**30
default_generators = ()  # as in the real module, empty until the device starts
_initialized = False  # torch.utils.checkpoint reads it


def _index(device=None):
    if isinstance(device, int):
        return device
    device = torch.device("npu" if device is None else device)
    if device.type != "npu":
        raise ValueError(f"Expected a npu device, but got: {device}")
    return current_device() if device.index is None else device.index


# Devices


def device_count():
    return _COUNT


def is_available():
    return _COUNT > 0


def init():
    global default_generators, _initialized
    default_generators, _initialized = _generators(), True


_lazy_init = init


def is_initialized():
    return _initialized


def _is_in_bad_fork():
    return False


def _lazy_call(function, **_options):
    function()


def current_device():
    return accelerator.current_device_index()


def set_device(device):
    accelerator.set_device_index(_index(device))


def synchronize(device=None):
    accelerator.synchronize(_index(device))


class device(accelerator.device_index):
    def __init__(self, device):
        super().__init__(_index(device))


def get_device_name(device=None):
    return "Ascend stand-in"


def get_device_properties(device=None):
    return SimpleNamespace(name=get_device_name(), total_memory=_MEMORY)


def get_device_capability(device=None):
    return None  # so does the real one, unless it is configured


def mem_get_info(device=None):
    return _MEMORY - memory_allocated(), _MEMORY


def is_bf16_supported():
    return True


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


# Random numbers


@cache
def _generators():
    return tuple(map(torch.ops.stand_in.default_generator, range(_COUNT)))


def manual_seed(seed):
    _generators()[current_device()].manual_seed(int(seed))


def manual_seed_all(seed):
    for generator in _generators():
        generator.manual_seed(int(seed))


def initial_seed():
    return _generators()[current_device()].initial_seed()


def get_rng_state(device="npu"):
    return _generators()[_index(device)].get_state()


def set_rng_state(new_state, device="npu"):
    _generators()[_index(device)].set_state(new_state)


def get_rng_state_all():
    return [generator.get_state() for generator in _generators()]


def set_rng_state_all(new_states):
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


random = SimpleNamespace(**{name: value for name, value in globals().items() if "rng_state" in name})


# Streams


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, f"npu:{_index(device)}", priority=priority)

    # torch's own methods refuse a subclass of its event.
    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "npu", enable_timing=enable_timing)


def current_stream(device=None):
    now = accelerator.current_stream(_index(device))
    return Stream(stream_id=now.stream_id, device_index=now.device_index, device_type=now.device_type)


def default_stream(device=None):
    return Stream(stream_id=0, device_index=_index(device), device_type=current_stream().device_type)


def set_stream(stream):
    accelerator.set_stream(stream)


def stream(stream):
    return nullcontext() if stream is None else stream


def is_current_stream_capturing():
    return False


class NPUGraph:
    def __init__(self):
        raise NotImplementedError("the stand-in does not simulate graphs")
