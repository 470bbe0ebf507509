"""Keeps Megatron's host and device random streams separate on a CPU, where one generator would serve both."""

from __future__ import annotations

import logging
from functools import wraps
from types import ModuleType
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch.cpu import generators


def drop_false_alarm(module: ModuleType) -> None:
    """Drops Megatron's warning that the CPU's RNG state changed, since here that state is the device's."""

    def is_real(record: logging.LogRecord) -> bool:
        return record.msg != "CPU RNG state changed within GPU RNG context"

    logger = logging.getLogger(module.__name__)
    context.assign(logger, "filters", [*logger.filters, is_real])


def keep_host_stream(original: Function) -> Function:
    """Gives the host a random stream of its own before Megatron seeds the device."""

    @wraps(original)
    def model_parallel_cuda_manual_seed(*args: Any, **kwargs: Any) -> Any:
        generators.streams.separate()
        context.assign(generators.streams, "stay_separate", True)
        return original(*args, **kwargs)

    return model_parallel_cuda_manual_seed


def on_the_host(original: Function) -> Function:
    """Makes a weight initialiser draw from the host's random stream."""

    @wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        with generators.on_the_host():
            return original(*args, **kwargs)

    return initialize
