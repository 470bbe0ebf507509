"""Random numbers on a CPU, whose one generator must play both the host's and the device's.

The device keeps it, since dropout can draw from no other. The host gets a second one where sharing would show.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from itertools import islice
from types import ModuleType
from typing import Any

import torch

from autopatch.patches import context
from autopatch.patches.arguments import Function
from autopatch.patches.torch import callers

_CHOSEN_SEEDS = 2**32  # torch picks 64 random bits for a generator that nobody has seeded


class _Host:
    def __init__(self) -> None:
        self.generator = torch.Generator()
        self.megatron_seed: int | None = None
        self.has_own_seed = False  # if not, only data loaders use the second generator
        self.is_diverted = False

    @contextmanager
    def drawing(self) -> Iterator[None]:
        device_state = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(device_state)

    def drawing_if_seeded(self) -> Any:
        return self.drawing() if self.has_own_seed else nullcontext()


_host = _Host()


def drop_false_alarm(module: ModuleType) -> None:
    def is_real(record: logging.LogRecord) -> bool:
        return record.msg != "CPU RNG state changed within GPU RNG context"

    logger = logging.getLogger(module.__name__)
    context.assign(logger, "filters", [*logger.filters, is_real])


def keep_host_stream(original: Function) -> Function:
    global _host
    host = _host = _Host()

    @wraps(original)
    def model_parallel_cuda_manual_seed(seed: int, *args: Any, **kwargs: Any) -> Any:
        if host.megatron_seed is None:
            _divert_loader_seeds(host)
        if not host.has_own_seed:
            host.generator.set_state(torch.default_generator.get_state())
            earlier = host.generator.initial_seed()
            host.has_own_seed = earlier < _CHOSEN_SEEDS and earlier not in (seed, host.megatron_seed)
        if host.has_own_seed and not host.is_diverted:
            _divert_host_draws(host)
        host.megatron_seed = seed
        return original(seed, *args, **kwargs)

    return model_parallel_cuda_manual_seed


def on_the_host(original: Function) -> Function:
    @wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        with _host.drawing_if_seeded():
            return original(*args, **kwargs)

    return initialize


def _divert_loader_seeds(host: _Host) -> None:
    """A resumed run starts its loaders after it has restored the generator, which would shift every dropout mask."""
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    context.assign(iterator, "__init__", _within(iterator.__init__, lambda _keywords: host.drawing()))


def _divert_host_draws(host: _Host) -> None:
    host.is_diverted = True
    called_by_script = callers.script_test()

    def if_no_device(keywords: dict[str, Any]) -> Any:
        # A torch.device may have been "cuda" when it was made.
        on_host = keywords.get("device") in (None, "cpu") and keywords.get("out") is None
        return host.drawing_if_seeded() if on_host else nullcontext()

    def if_the_script_asks(_keywords: dict[str, Any]) -> Any:
        # torch's own checkpointing saves this state in order to repeat dropout.
        return host.drawing_if_seeded() if called_by_script() else nullcontext()

    for name in ("rand", "randn", "randint", "randperm"):
        context.assign(torch, name, _within(getattr(torch, name), if_no_device))
    for name in ("get_rng_state", "set_rng_state", "initial_seed"):
        context.assign(torch, name, _within(getattr(torch, name), if_the_script_asks))

    seed_both, shuffle = torch.manual_seed, torch.utils.data.RandomSampler.__iter__

    @wraps(seed_both)
    def manual_seed(seed: int) -> Any:
        host.has_own_seed, host.megatron_seed = False, -1
        return seed_both(seed)

    @wraps(shuffle)
    def __iter__(self: Any) -> Iterator[int]:
        order = shuffle(self)
        with host.drawing_if_seeded():  # it draws its seed along with its first index
            first = list(islice(order, 1))
        yield from first
        yield from order

    context.assign(torch, "manual_seed", manual_seed)
    context.assign(torch.utils.data.RandomSampler, "__iter__", __iter__)


def _within(function: Function, stream_for: Function) -> Function:
    @wraps(function)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        with stream_for(kwargs):
            return function(*args, **kwargs)

    return diverted
